"""Writes a workload as TOML, with each distribution on one line and no number more exact than it deserves."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from tracekit.workloads.describe.tables import rounded
from tracekit.workloads.spec import Workload

_LISTS_OF_TABLES, _TABLES = ("stages", "groups", "prefixes"), ("service", "subagents")
_FIRST_KEYS = ("name", "share", "model")
_WHOLE_FROM = 50  # a shorter length keeps its fraction, since one token is over 2% of it


def toml_of(spec: Workload) -> str:
    return "\n".join(_lines(msgspec.to_builtins(spec), "")) + "\n"


def _lines(table: dict[str, Any], place: str) -> Iterator[str]:
    for key in sorted(table, key=lambda key: key not in _FIRST_KEYS):
        if key not in (*_LISTS_OF_TABLES, *_TABLES):
            yield f"{key} = {_value(table[key], is_length=key.endswith('tokens'))}"
    for key in ("service", "stages", "prefixes", "subagents", "groups"):
        header = f"[{place}{key}]" if key in _TABLES else f"[[{place}{key}]]"
        for inner in [table[key]] if key in _TABLES and key in table else table.get(key, ()):
            yield from ("", header, *_lines(inner, f"{place}{key}."))


def _value(value: Any, *, is_length: bool) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_value(inner, is_length=is_length)}" for key, inner in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(_value(inner, is_length=is_length) for inner in value) + "]"
    if isinstance(value, float):
        number = rounded(value)
        return str(round(number)) if number.is_integer() or (is_length and number >= _WHOLE_FROM) else str(number)
    return json.dumps(value)
