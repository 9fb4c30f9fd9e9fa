"""A provider's usage object as a log holds it."""

from contextlib import suppress
from typing import Any

import msgspec

from tracekit.wire.tokens import TokenCounts, read_usage


def logged_counts(usage: Any) -> TokenCounts:
    """Tools that rewrite a log turn its counts into text or give them a decimal point."""
    return read_usage(_with_whole_numbers(usage))


def _with_whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_whole_numbers(inner) for name, inner in value.items()}
    if isinstance(value, str | float):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(value, int, strict=False)
    return value
