"""The prefixes that were in the server's cache before a trace began.

Each lap of --loop has a salt of its own. These prefixes keep the run's salt on every lap, so they are cached once,
before the run, and a lap's own words follow them.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from tracekit.trace.ids import key_of
from tracekit.wire.conversation import Message, Part, Text, ToolResult

WHOLE = -1
NO_MESSAGES = 0  # the key of an empty conversation


class WarmPrefixes(msgspec.Struct, frozen=True):
    blocks: set[int] = set()
    messages: dict[int, int] = {}  # by `message_key`: the warm characters of its `longest_text`, or WHOLE


def message_key(previous: int, message: Message) -> int:
    """Stands for the conversation up to and including this message, as the model sees it."""
    return key_of(f"{previous} {message!r}")


def longest_text(message: Message) -> str:
    return max(_texts(message.parts), key=len, default="")


def with_text_replaced(value: Any, old: str, new: str) -> Any:
    """A message of any API with one of its strings replaced."""
    if isinstance(value, dict):
        return {name: with_text_replaced(inner, old, new) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_text_replaced(inner, old, new) for inner in value]
    return new if value == old else value


def _texts(parts: list[Part]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Text):
            yield part.text
        elif isinstance(part, ToolResult):
            yield from _texts(part.parts)
