"""What a replay needs to know of its trace beforehand."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.jsonio import dumps, loads
from tracekit.common.units import SECOND
from tracekit.content.render import Block, TraceMessage
from tracekit.replayer.driver.feed import carried
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import Row
from tracekit.trace.history import IS_REPLAYED, cut
from tracekit.trace.read import Trace
from tracekit.wire.apis import APIS
from tracekit.wire.apis.base import text_of

_JOINED_WITHIN_NS = 600 * SECOND  # a session that was silent for longer is unlikely to have been in the cache
_JOINED_WITHIN_ROWS = 50_000


@dataclass(frozen=True)
class Kind:
    """The requests of one API and one recorded model."""

    api: str
    model: str | None
    requests: int
    with_text: int
    output_tokens: int
    longest_prompt: int
    longest_exchange: int
    chains_responses: bool


class Survey:
    def __init__(self, trace: Trace, options: ReplayOptions, api: str | None) -> None:
        self.trace, self._api = trace, api
        duration_ns = options.time_ns("duration")
        self._until_ns = duration_ns * options.speed_factor if duration_ns and not options.concurrency else math.inf
        prompt, body = pl.col("input_tokens").fill_null(0), pl.col("options")
        kinds = (
            self.sent("api", "model", "input_tokens", "output_tokens", "options")
            .group_by(pl.lit(api).alias("api") if api else pl.col("api").fill_null("chat"), "model")
            .agg(
                requests=pl.len(),
                with_text=body.count(),
                output_tokens=pl.sum("output_tokens"),
                longest_prompt=prompt.max(),
                longest_exchange=(prompt + pl.col("output_tokens").fill_null(0)).max(),
                chains_responses=body.str.contains('"previous_response_id"', literal=True).any(),
            )
            .sort("requests", "api", "model", descending=True)
        )
        with trace.reading():
            self.kinds = [Kind(*values) for values in kinds.collect(engine="streaming").iter_rows()]
            # With these, every column has been read once, so no damage is first met in mid-run.
            rest = trace.columns("options", "tools", "reply", "group", "tokens_source", "measured")
            has_json = rest.select(pl.all().max()).collect(engine="streaming").row(0)[:2] != (None, None)
        if not self.kinds:
            raise InputError(f"{trace.name} has no request to send{' within --duration' if duration_ns else ''}.")
        planned_s = min(self._until_ns, trace.duration_ns) / options.speed_factor / SECOND
        self.output_tokens_per_s = sum(kind.output_tokens for kind in self.kinds) / max(planned_s, 1)
        trace.check_prompts()
        if has_json:
            for rows in trace.batches(generate=False):
                carried(rows, api, trace.name)

    def sent(self, *columns: str) -> pl.LazyFrame:
        """Some columns of the rows that are planned within the duration."""
        rows = self.trace.columns(*{*columns, "arrival_ns", "status"})
        return rows.filter(IS_REPLAYED, pl.col("arrival_ns") < self._until_ns).select(columns)

    def first_row(self) -> Row:
        rows = next(rows for rows in self.trace.batches() if rows.select(IS_REPLAYED.any()).item())
        first = cut(rows, pl.col("id") == rows.filter(IS_REPLAYED)["id"][0])
        return _as_row(carried(first, self._api, self.trace.name).row(0, named=True))

    def joined_histories(self) -> Iterator[Row]:
        """For each session that the trace joins in mid-conversation, a request that puts its history in the cache."""
        trace, read, begun = self.trace, 0, 0
        for rows in trace.batches(generate=False):
            if read >= _JOINED_WITHIN_ROWS or rows["arrival_ns"][0] >= _JOINED_WITHIN_NS:
                return
            opens = pl.Series(trace.families[read : read + rows.height]) == pl.int_range(
                read, read + rows.height, eager=True
            )
            openers = rows.with_columns(family=opens.cum_sum().cast(pl.Int64) - 1 + begun).filter(opens)
            read, begun = read + rows.height, begun + openers.height
            joined = openers.filter(
                IS_REPLAYED,
                pl.col("arrival_ns") < min(self._until_ns, _JOINED_WITHIN_NS),
                pl.col("cached_tokens").ne_missing(0),  # production's own cache was cold for it
                pl.col("added").list.eval(pl.element().struct["role"] == "assistant").list.any(),
            )
            for row in map(_as_row, carried(joined, self._api, trace.name).iter_rows(named=True)):
                if history := _history(row):
                    yield history


def _as_row(columns: dict[str, Any]) -> Row:
    return msgspec.convert(columns, Row)


def _history(row: Row) -> Row | None:
    """The row up to its last reply, with its `input_tokens` cut in proportion."""
    messages = row.added
    end = max(at for at, message in enumerate(messages) if message.role == "assistant") + 1
    closing: tuple[TraceMessage, ...]
    if row.options is None:
        history, closing = messages[:end], (TraceMessage("user", blocks=[Block(0, 1)]),)
    elif end < len(messages) and messages[end].role == "user" and text_of(loads(messages[end].json or "0")):
        history, closing = messages[:end], (TraceMessage("user", dumps(APIS[row.api].message("user", ".")).decode()),)
    else:  # a tool call may not be left unanswered, so stop before it
        while end and messages[end - 1].role == "assistant":
            end -= 1
        history, closing = messages[:end], ()
    if not history:
        return None
    tools = len(row.tools or "")
    share = (tools + sum(map(_size, history))) / max(tools + sum(map(_size, messages)), 1)
    tokens = round(share * (row.input_tokens or 0))
    return msgspec.structs.replace(row, added=history + closing, input_tokens=tokens, output_tokens=1, status=None)


def _size(message: TraceMessage) -> int:
    return len(message.json) if message.json else sum(block.tokens for block in message.blocks or ())
