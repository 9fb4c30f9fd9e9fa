"""Fuzzes the importers, outside the test run: any file gives a valid trace or an InputError.

pip install atheris && python tests/fuzz/importers.py CORPUS_FOLDER -max_total_time=300

Fill the folder with small files of each format. Half of the mutations put an odd value into a JSON file's
structure, which changing bytes alone seldom does.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tracekit.formats"]):
    from tracekit import InputError, import_trace, read_trace

_ODD = [None, True, -1, 0, 1.5, 2**63, 10**30, 1e308, "", "\ud800", "x", "{}", "[{}]", [], [[]], [None], {}, {"a": {}}]
_FOLDER = tempfile.TemporaryDirectory()


def mutate(data: bytes, most: int, seed: int) -> bytes:
    rng = random.Random(seed)
    try:
        records = [json.loads(line) for line in data.splitlines()]
    except (ValueError, RecursionError):
        records = []
    if not records or rng.random() < 0.5:
        return atheris.Mutate(data, most)
    return "\n".join(map(json.dumps, _with_odd_value(records, rng, top=True))).encode()[:most]


def _with_odd_value(value: object, rng: random.Random, top: bool = False) -> object:
    if isinstance(value, str) and value[:2] in ('{"', "[{") and rng.random() < 0.8:
        try:
            return json.dumps(_with_odd_value(json.loads(value), rng))
        except ValueError:
            return ""
    if not isinstance(value, dict | list) or not value or (not top and rng.random() < 0.1):
        return json.loads(json.dumps(rng.choice(_ODD)))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = _with_odd_value(value[key], rng)
    return value


def check(data: bytes) -> None:
    (path := Path(_FOLDER.name, "input")).write_bytes(data)
    try:
        imported = import_trace(path, path.with_name("trace.parquet"), force=True)
    except InputError as error:
        assert str(path) in str(error), error
    else:
        assert read_trace(imported).height == imported.requests


if __name__ == "__main__":
    atheris.Setup(sys.argv, check, custom_mutator=mutate)
    atheris.Fuzz()
