"""Reads a trace in batches, and deals its rows to the workers as they ask for them."""

import itertools
import secrets
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.jsonio import dumps, loads
from tracekit.common.scratch import Scratch
from tracekit.common.units import SECOND
from tracekit.content.blocks import BlockEncoder
from tracekit.content.cache import IdealCache
from tracekit.replayer.channel import Rows
from tracekit.replayer.plan import Lap, Load, Row
from tracekit.trace.history import IS_REPLAYED
from tracekit.trace.read import Trace
from tracekit.trace.schema import NOT_REPLAYED
from tracekit.wire.apis import APIS
from tracekit.wire.convert import CannotCarryError, carry_message, carry_options

_ROWS_AT_A_TIME = 8192  # so that the driver's bursts of work, which can take the loop's core, are short
_TEXT_ROWS_AT_A_TIME = 1024
# Earlier prompts' blocks take about 4 KB a row. The disk is slower, so a minute's worth stays in memory, within limits.
_REMEMBERED_BYTES_PER_RATE, _LEAST_REMEMBERED, _MOST_REMEMBERED = 60 * 4096, 16 << 20, 1 << 30
_ROWS_PER_MESSAGE = 512
_BYTES_PER_MESSAGE = 256 << 10
_SENT_COLUMNS = [name for name in Row.__struct_fields__ if name != "lap"]


@dataclass(frozen=True)
class Selection:
    """How the trace's rows are changed on their way out."""

    api: str | None = None
    measure_from_ns: int = 0
    live_history: bool = False
    loop: bool = False
    primed_tokens: Mapping[int, int] = field(default_factory=dict)  # by request


class Feed:
    def __init__(self, trace: Trace, load: Load, selection: Selection, workers: int) -> None:
        self._trace, self._load, self._selection = trace, load, selection
        first_rows = trace.families
        is_first = first_rows == np.arange(len(trace), dtype=np.int32)
        self._family = (np.cumsum(is_first, dtype=np.int32) - 1)[first_rows]
        families = int(is_first.sum())
        self._size = np.bincount(self._family).astype(np.int32)
        self._last_row = np.empty(families, np.int32)
        self._last_row[self._family] = np.arange(len(trace), dtype=np.int32)
        # A lap ends one mean gap after its last arrival.
        lap_ns = trace.duration_ns + trace.duration_ns // max(len(trace) - 1, 1)
        self.lap = Lap(int(trace.ids.max() - trace.ids.min()) + 1, families, lap_ns)
        if selection.loop and not (lap_ns or load.concurrency):
            raise InputError(f"{trace.name} takes no time, so --loop needs --concurrency.")
        if selection.loop and self.lap.ids > 1 << 40:
            raise InputError(f"{trace.name} has ids too far apart for --loop to number its laps. Number them from 0.")
        self._batches = self._laps()
        self._dealt: list[deque[tuple[int, pl.DataFrame]]] = [deque() for _ in range(workers)]

    def next_rows(self, worker: int) -> tuple[Rows, bytes, list[int]]:
        """A worker's next message, its payload, and the ids that it is to log."""
        dealt = self._dealt[worker]
        while not dealt:
            if (batch := next(self._batches, None)) is None:
                return Rows(0, last=True), b"", []
            lap, rows = batch
            # By slot, or a worker with a larger share of the concurrency would run out of sessions first.
            slot = (pl.col("family") + lap * self.lap.families) % (self._load.concurrency or len(self._dealt))
            for number, queue in enumerate(self._dealt):
                share = rows.filter(slot % len(self._dealt) == number)
                queue += [(lap, share)] if share.height else []
        lap, rows = dealt.popleft()
        fitting = (rows["line"].head(_ROWS_PER_MESSAGE).str.len_bytes().cum_sum() <= _BYTES_PER_MESSAGE).sum()
        taken = rows.head(max(int(fitting), 1))
        if rows.height > taken.height:
            dealt.appendleft((lap, rows.slice(taken.height)))
        ids = [id_ + lap * self.lap.ids for id_ in taken["logged_id"] if id_ is not None]
        return Rows(lap, last=False), "\n".join(taken["line"].to_list()).encode(), ids

    def _laps(self) -> Iterator[tuple[int, pl.DataFrame]]:
        only_batch: list[pl.DataFrame] = []
        for lap in itertools.count() if self._selection.loop else [0]:
            for number, rows in enumerate(only_batch or self._lines()):
                only_batch = [] if number else [rows]  # a short trace is read once, not on every lap
                yield lap, rows

    def _lines(self) -> Iterator[pl.DataFrame]:
        """Rows as JSON, in the order that the schedule needs."""
        by_family = self._load.closed or bool(self._load.concurrency)
        logged_id = pl.when(IS_REPLAYED).then("id")
        held, read, whole_below = pl.DataFrame(), 0, 0
        for rows in self._rows():
            read += rows.height
            known = [name for name in _SENT_COLUMNS if name in rows and rows[name].null_count() < rows.height]
            lines = rows.select("family", line=pl.struct(known).struct.json_encode(), logged_id=logged_id)
            if by_family:
                # A faster server makes a later turn due before its arrival time, so a family goes out whole.
                open_ended = self._last_row[whole_below:read] >= read
                whole_below = whole_below + int(open_ended.argmax()) if open_ended.any() else read
                held = pl.concat([held, lines])
                is_whole = pl.col("family") < whole_below
                lines, held = held.filter(is_whole).sort("family", maintain_order=True), held.filter(~is_whole)
            if lines.height:
                yield lines

    def _rows(self) -> Iterator[pl.DataFrame]:
        selection, read, begun = self._selection, 0, 0
        starts_ns = np.empty(len(self._size), np.int64)
        for rows, ideal in self._with_ideal_hits():
            family = self._family[read : read + rows.height]
            if self._load.duration_ns:  # so that the report can tell which sessions were cut short
                rows = rows.with_columns(session_requests=self._trace.session_requests[read : read + rows.height])
            read += rows.height
            numbers, firsts = np.unique(family, return_index=True)
            starts_ns[numbers[numbers >= begun]] = rows["arrival_ns"].to_numpy()[firsts[numbers >= begun]]
            begun = max(begun, int(numbers[-1]) + 1)
            primed = pl.col("id").replace_strict(selection.primed_tokens, default=None, return_dtype=pl.Int64)
            yield carried(rows, selection.api, self._trace.name).with_columns(
                measured=pl.col("measured") & (pl.col("arrival_ns") >= selection.measure_from_ns),
                family=family,
                family_size=self._size[family],
                family_start_ns=starts_ns[family],
                ideal_cached_tokens=pl.max_horizontal(ideal, primed) if selection.primed_tokens else ideal,
            )

    def _with_ideal_hits(self) -> Iterator[tuple[pl.DataFrame, pl.Series]]:
        cache, knows_the_past = IdealCache(holds_replies=self._selection.live_history), True
        rate = len(self._trace) * self._load.speed * SECOND / max(self._trace.duration_ns, 1)
        room = int(np.clip(rate * _REMEMBERED_BYTES_PER_RATE, _LEAST_REMEMBERED, _MOST_REMEMBERED))
        with closing(Scratch(room, sys.maxsize)) as scratch:
            encoder = BlockEncoder(secrets.token_bytes(32), scratch)
            for batch in self._trace.batches():
                for rows in batch.iter_slices(_TEXT_ROWS_AT_A_TIME if batch["options"].count() else _ROWS_AT_A_TIME):
                    hits = pl.Series(dtype=pl.Int64).clear(rows.height)
                    try:
                        hits = cache.hit_tokens(encoder.convert(rows)) if knows_the_past else hits
                    except OSError:  # no room for temporary files, which is no reason to stop the load
                        knows_the_past = False
                    yield rows, hits


def carried(rows: pl.DataFrame, api: str | None, name: str) -> pl.DataFrame:
    """The rows as requests to `api`. A recorded body that it cannot carry is refused."""
    if api is None:
        return rows
    is_foreign = (rows["api"] != api) & rows["options"].is_not_null()
    if is_foreign.any():
        target, converted = APIS[api], rows.to_dicts()
        for row in (converted[at] for at in is_foreign.arg_true()):
            source = APIS[row["api"]]
            try:
                if row["status"] not in NOT_REPLAYED:  # of the others, only the messages can go out, in later turns
                    row["options"] = dumps(carry_options(loads(row["options"]), row["tools"], source, target)).decode()
                for at, message in enumerate(row["added"] or ()):
                    is_first = at == 0 and (row["base"] is None or row["keep"] == 0)
                    is_reply = message["role"] == "assistant" or message["reply_to"] is not None
                    moved = carry_message(loads(message["json"]), source, target, is_first=is_first, is_reply=is_reply)
                    message["role"], message["json"] = target.role(moved), dumps(moved).decode()
            except CannotCarryError as error:
                raise InputError(
                    f"{name}: request {row['id']} was recorded for {source.name}, and {api} cannot carry {error}."
                    ' Leave out --api, or replay the text-free copy that "tracekit anonymize" makes.'
                ) from None
        rows = pl.DataFrame(converted, rows.schema)
    return rows.with_columns(api=pl.lit(api))
