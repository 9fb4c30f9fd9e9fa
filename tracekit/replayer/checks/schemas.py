"""Holds JSON against schemas. A trace may be a stranger's, and a schema can be made to run without end or to fill the
memory, so the validator runs in a child process under limits. It fetches nothing."""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from tracekit.common.children import start_module
from tracekit.common.jsonio import loads

_CPU_SECONDS = 1.0  # for one value; a real schema takes microseconds
_MEMORY_BYTES = 2 << 30
_MOST_RUNAWAYS = 10  # then no more schemas are tried, so that a trace full of them cannot hold up the report
_FITS, _MISFITS, _UNUSABLE = b"y", b"n", b"?"
_RESULTS = {_FITS[0]: True, _MISFITS[0]: False, _UNUSABLE[0]: None}

Question = tuple[bytes, str]
"""A schema and a value, both as JSON."""


class SchemaChecker:
    def __init__(self) -> None:
        self._runaways: set[bytes] = set()

    def fit(self, questions: Sequence[Question]) -> dict[Question, bool | None]:
        """Whether each value fits its schema. None where the schema is broken, points elsewhere, or ran too long."""
        answers: dict[Question, bool | None] = dict.fromkeys(questions)
        left = list(answers)
        while len(self._runaways) < _MOST_RUNAWAYS and (left := [q for q in left if q[0] not in self._runaways]):
            results = _ask_a_child(left)
            answers.update(zip(left, map(_RESULTS.get, results), strict=False))
            if left := left[len(results) :]:
                self._runaways.add(left[0][0])
        return answers


def _ask_a_child(questions: list[Question]) -> bytes:
    """A byte for each question, up to the one that it died of."""
    numbers = {schema: number for number, schema in enumerate(dict.fromkeys(schema for schema, _ in questions))}
    message = msgspec.msgpack.encode([list(numbers), [(numbers[schema], value) for schema, value in questions]])
    with start_module(__name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        return child.communicate(message)[0]


def _answer() -> None:
    import jsonschema_rs

    schemas, questions = msgspec.msgpack.decode(sys.stdin.buffer.read())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))

    @cache
    def validator(number: int) -> Any:
        try:
            return jsonschema_rs.validator_for(loads(schemas[number]), validate_formats=False, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError):
            return None

    for number, value in questions:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # its signal ends the process, even inside the validator
        try:
            result = (
                (_FITS if usable.is_valid(loads(value)) else _MISFITS) if (usable := validator(number)) else _UNUSABLE
            )
        except ValueError:
            result = _UNUSABLE
        os.write(sys.stdout.fileno(), result)


if __name__ == "__main__":
    _answer()
