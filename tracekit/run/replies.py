"""The words in which a run stores what its replies were like."""

from collections.abc import Iterable
from typing import Literal

import polars as pl

InvalidKind = Literal[
    "unknown_tool",
    "arguments_not_json",
    "arguments_off_schema",
    "output_not_json",
    "output_off_schema",
    "repetition",
    "broken_characters",
]

_FINISHES = {
    "stop": ("eos", "eos_token", "end_turn", "stop_sequence", "completed"),
    "length": ("max_tokens", "max_output_tokens", "incomplete", "model_length", "model_context_window_exceeded"),
    "tool_calls": ("tool_use", "function_call"),
    "refusal": ("content_filter",),
}


def finish_of(finish_reason: pl.Expr) -> pl.Expr:
    """A server's finish reason, in words that are the same for every API."""
    return finish_reason.str.to_lowercase().replace({own: word for word in _FINISHES for own in _FINISHES[word]})


def tools_called(names: Iterable[str]) -> str:
    """Their order and number are left out, since they vary between equally good replies."""
    return ", ".join(sorted(set(names)))
