"""Reads a trace in batches, and deals its rows to the workers as they ask for them."""

import itertools
import math
import secrets
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.scratch import Scratch
from tracekit.common.units import SECOND
from tracekit.content.blocks import BlockEncoder
from tracekit.content.cache import IdealCache
from tracekit.replayer.channel import Rows
from tracekit.replayer.driver.order import Places, earliest_ns, in_order
from tracekit.replayer.plan import Lap, Load, Row
from tracekit.trace.graph import Positions
from tracekit.trace.history import IS_REPLAYED
from tracekit.trace.read import Trace
from tracekit.wire.apis import DEFAULT_API

_ROWS_AT_A_TIME = 8192  # so that the driver's bursts of work, which can take the loop's core, are short
_TEXT_ROWS_AT_A_TIME = 1024
# Earlier prompts' blocks take about 4 KB a row. The disk is slower, so a minute's worth stays in memory, within limits.
_REMEMBERED_BYTES_PER_RATE, _LEAST_REMEMBERED, _MOST_REMEMBERED = 60 * 4096, 16 << 20, 1 << 30
_ROWS_PER_MESSAGE = 512
_BYTES_PER_MESSAGE = 256 << 10
_SENT_COLUMNS = [name for name in Row.__struct_fields__ if name != "lap"]
KIND = pl.concat_str(
    pl.col("api").fill_null(DEFAULT_API.name), "model", separator=" ", ignore_nulls=True
).str.strip_chars()
"""The `template_key` of a row's recorded API and model."""


@dataclass(frozen=True)
class Selection:
    """How the trace's rows are changed on their way out."""

    apis: Mapping[str, str] = field(default_factory=dict)  # the one to use, by the recorded one
    measure_from_ns: int = 0
    live_history: bool = False
    loop: bool = False
    primed_tokens: Mapping[int, int] = field(default_factory=dict)  # by request
    servers: int = 1
    unsent: frozenset[str] = frozenset()  # kinds that no server has a route for


class Feed:
    def __init__(self, trace: Trace, load: Load, selection: Selection, workers: int) -> None:
        self._trace, self._load, self._selection = trace, load, selection
        self._family = family_numbers(trace)
        self._size = np.bincount(self._family).astype(np.int32)
        self._earliest_ns = earliest_ns(trace, load)
        needed = self._family if load.concurrency else self._earliest_ns
        self._order = np.argsort(needed, kind="stable").astype(np.int32)
        # A session's next lap must go to the same server, which holds its warm prefix.
        families = math.ceil(len(self._size) / selection.servers) * selection.servers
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
        trace, knows_the_past = self._trace, True
        cache = IdealCache(holds_replies=self._selection.live_history)
        has_text = trace.has_text().any()
        with closing(block_scratch(len(trace) * self._load.speed * SECOND / max(trace.duration_ns, 1))) as scratch:
            encoder = BlockEncoder(secrets.token_bytes(32), scratch)
            for order, rows in in_order(trace, self._order, _TEXT_ROWS_AT_A_TIME if has_text else _ROWS_AT_A_TIME):
                hits = pl.Series(dtype=pl.Int64).clear(rows.height)
                try:
                    hits = cache.hit_tokens(encoder.convert(rows)) if knows_the_past else hits
                except OSError:  # no room for temporary files, which is no reason to stop the load
                    knows_the_past = False
                positions = np.sort(order)
                rows = self._placed(rows, positions, hits)
                known = [name for name in _SENT_COLUMNS if name in rows and rows[name].null_count() < rows.height]
                line = pl.struct(known).struct.json_encode()
                lines = rows.select("family", line=line, logged_id=pl.when(IS_REPLAYED).then("id"))
                yield lines[np.searchsorted(positions, order)]

    def _placed(self, rows: pl.DataFrame, positions: Places, ideal_hits: pl.Series) -> pl.DataFrame:
        """The rows with their place in the run."""
        selection, family = self._selection, self._family[positions]
        primed = pl.col("id").replace_strict(selection.primed_tokens, default=None, return_dtype=pl.Int64)
        api = pl.col("api").replace(selection.apis) if selection.apis else pl.col("api")
        if selection.unsent:
            rows = rows.with_columns(
                status=pl.when(KIND.is_in(selection.unsent)).then(pl.lit("rejected")).otherwise("status")
            )
        if self._load.duration_ns:  # so that the report can tell which sessions were cut short
            rows = rows.with_columns(session_requests=self._trace.session_requests[positions])
        return rows.with_columns(
            api=api,
            recorded_api=pl.when(api != pl.col("api")).then("api"),
            measured=pl.col("measured") & (pl.col("arrival_ns") >= selection.measure_from_ns),
            family=family,
            family_size=self._size[family],
            earliest_ns=self._earliest_ns[positions],
            ideal_cached_tokens=pl.max_horizontal(ideal_hits, primed) if selection.primed_tokens else ideal_hits,
        )


def family_numbers(trace: Trace) -> Positions:
    """For each row, the number of its family, in order of first arrival."""
    is_first = trace.families == np.arange(len(trace), dtype=np.int32)
    numbers: Positions = (np.cumsum(is_first, dtype=np.int32) - 1)[trace.families]
    return numbers


def block_scratch(rows_per_s: float) -> Scratch:
    room = int(np.clip(rows_per_s * _REMEMBERED_BYTES_PER_RATE, _LEAST_REMEMBERED, _MOST_REMEMBERED))
    return Scratch(room, sys.maxsize)
