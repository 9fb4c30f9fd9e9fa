"""Reads values out of JSON that others wrote, where any field may be absent or of another type."""

from typing import Any

from tracekit.common.jsonio import Json


def count(value: object) -> int | None:
    """A token count, if the server sent a sane one."""
    return value if type(value) is int and 0 <= value < 1 << 40 else None


def string(value: object) -> str:
    return value if type(value) is str else ""


def mapping(value: object) -> Json:
    return value if type(value) is dict else {}


def mappings(value: object) -> list[Json]:
    """The objects in a list."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def flag(value: object) -> bool | None:
    return value if type(value) is bool else None


def present(**fields: Any) -> Json:
    """An object of the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}
