"""Mooncake: JSON Lines of lengths and hash ids. Where it states no sessions, none are made up."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
import polars as pl

from tracekit.common.units import MS
from tracekit.content.blocks import BlockEncoder
from tracekit.formats.ingest.whole_prompts import whole_prompts
from tracekit.formats.tables.log import Layout, has_numeric_times
from tracekit.trace.history import Row
from tracekit.trace.read import Trace
from tracekit.trace.schema import NOT_REPLAYED


def _has_milliseconds(rows: pl.DataFrame) -> bool:
    """Other logs have the same three names, with dates or with seconds and their fractions."""
    has_fractions = rows["arrival"].cast(pl.String).str.contains(r"^\d+[.,]\d*[1-9]").any()
    return has_numeric_times(rows) and ("hash_ids" in rows.columns or not has_fractions)


LAYOUT = Layout(
    {"arrival": "timestamp", "input_tokens": "input_length", "output_tokens": "output_length"},
    {"hash_ids": "hash_ids", "session": "session_id"},
    time_unit="ms",
    fits=_has_milliseconds,
)

OPENING = b'{"exported_by":"tracekit",'


class _Message(NamedTuple):
    end: int  # in tokens from the prompt's start
    ids: list[int]  # of the whole blocks that end in it
    partial: list[int]  # the last block's id, if a prompt that stops here stops inside one


def write(trace: Trace, block_size: int) -> Iterator[bytes]:
    """The requests that a replay would send. Two share a hash id when they share all up to that block's end."""
    first_ids: dict[int, int] = {}
    unused = 0

    def extend(_: Row, previous: _Message | None, message: Any) -> _Message:
        nonlocal unused
        end, partial = (previous.end, previous.partial) if previous else (0, [])
        ids: list[int] = []
        for block in message["blocks"]:
            start, end = end, end + block["tokens"]
            whole, is_ragged = end // block_size - start // block_size, end % block_size > 0
            first = first_ids.setdefault(hash((block["id"], start, end)), unused)
            unused = max(unused, first + whole + is_ragged)
            ids += range(first, first + whole)
            partial = [first + whole] * is_ragged
        return _Message(end, ids, partial)

    # Other readers pass over a field that they do not know, and --force needs one to know the file by.
    mark = {"exported_by": "tracekit"}
    for row, messages in whole_prompts(trace, extend, BlockEncoder(b"").convert):
        if row["status"] not in NOT_REPLAYED and messages[-1].end:
            line = {
                "timestamp": (row["arrival_ns"] + MS // 2) // MS,
                "input_length": messages[-1].end,
                "output_length": None if row["output_tokens"] is None else max(row["output_tokens"], 1),
                "hash_ids": [*(id for message in messages for id in message.ids), *messages[-1].partial],
            }
            yield orjson.dumps(mark | line)
            mark = {}
