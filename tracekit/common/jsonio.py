"""JSON as it is really sent: orjson, and the standard library for the lone surrogates and NaNs that it refuses."""

import json
from typing import Any

import orjson

Json = dict[str, Any]


def loads(data: bytes | str, errors: str = "replace") -> Any:
    """Raises ValueError on what is not JSON, or is nested more than about 1,000 deep. `errors` is for bad UTF-8."""
    try:
        return orjson.loads(data)
    except ValueError:
        text = data if isinstance(data, str) else data.decode(errors=errors)
        try:
            return json.loads(text, parse_constant=lambda _: None)
        except RecursionError:
            raise ValueError("JSON is nested too deeply") from None


def dumps(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except TypeError:
        try:
            return json.dumps(value, separators=(",", ":")).encode()
        except RecursionError:
            return _dumps_without_recursion(value)


def _dumps_without_recursion(value: object) -> bytes:
    """Both libraries write less depth than orjson reads, and all that was read must go out again."""
    pieces, left = [], [value]
    while left:
        item = left.pop()
        if isinstance(item, dict):
            inside = [piece for key, inner in item.items() for piece in (b",", key, b":", inner)]
            left += b"}", *inside[:0:-1], b"{"
        elif isinstance(item, list):
            left += b"]", *[piece for inner in item for piece in (b",", inner)][:0:-1], b"["
        else:
            pieces.append(item if isinstance(item, bytes) else dumps(item))
    return b"".join(pieces)


def storable(text: str) -> str:
    """The text with `?` for each lone surrogate, which Parquet cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()
