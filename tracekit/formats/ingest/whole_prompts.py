"""Whole prompts from a trace's rows, for the formats that repeat the history in every request."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import polars as pl

from tracekit.trace.history import Row
from tracekit.trace.read import Trace

T = TypeVar("T")


def whole_prompts(
    trace: Trace,
    extend: Callable[[Row, T | None, Any], T],
    convert: Callable[[pl.DataFrame], pl.DataFrame] | None = None,
) -> Iterator[tuple[Row, list[T]]]:
    """Each row with all its messages, each as `extend` made it, once, from the one before it."""
    last_use: dict[int, int] = {}
    for batch in trace.batches():
        last_use.update(batch.select("base", "id").drop_nulls().iter_rows())
    held: dict[int, list[T]] = {}
    for batch in trace.batches():
        for row in (convert(batch) if convert else batch).iter_rows(named=True, buffer_size=64):
            messages = [] if row["base"] is None else held[row["base"]][: row["keep"]]
            for message in row["added"]:
                messages.append(extend(row, messages[-1] if messages else None, message))
            if row["id"] in last_use:
                held[row["id"]] = messages
            if last_use.get(row["base"]) == row["id"]:
                del held[row["base"]]
            yield row, messages
