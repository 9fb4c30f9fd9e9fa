"""Runs the ordinary loop and schedule against a cluster."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tracekit.common.units import SECOND
from tracekit.replayer.channel import WorkerCounts
from tracekit.replayer.plan import Row
from tracekit.replayer.worker.loop import Loop
from tracekit.replayer.worker.schedule import Schedule
from tracekit.run.schema import REQUESTS
from tracekit.sim.engine import Engine
from tracekit.sim.virtual.cluster import SPAN_FIELDS, STEP_FIELDS, Cluster, Scenario

Watch = Callable[[WorkerCounts, int], bool]
"""Takes the counts so far and the virtual time, and ends the run by answering true."""

_WATCH_NS = SECOND
_ROWS_AT_A_TIME = 8192


@dataclass(frozen=True)
class Simulation:
    requests: pl.DataFrame  # as in a run, but for `longest_stall_ns`, which comes with the chunks
    spans: pl.DataFrame  # SPAN_FIELDS
    steps: pl.DataFrame  # `replica` and STEP_FIELDS
    engines: list[Engine]
    left_rows_out: bool
    stopped_ns: int | None


def simulate(
    scenario: Scenario, rows: Iterable[Row], watch: Watch | None = None, columns: Sequence[str] = tuple(REQUESTS.names)
) -> Simulation:
    """`rows` are in the order that the schedule needs. Only `columns` of the requests are kept."""
    schedule = Schedule(scenario.load)
    cluster, source, log = Cluster(scenario, schedule), _Rows(rows, watch), _Requests(columns)
    Loop(schedule, cluster, cluster.now, source, log).run()
    steps = [_frame(replica.steps, STEP_FIELDS).with_columns(replica=replica.number) for replica in cluster.replicas]
    return Simulation(
        requests=pl.DataFrame(pa.concat_tables(log.tables)),
        spans=_frame(cluster.spans, SPAN_FIELDS),
        steps=pl.concat(steps),
        engines=[replica.engine for replica in cluster.replicas],
        left_rows_out=schedule.left_rows_out,
        stopped_ns=cluster.now() if source.stopped else None,
    )


def _frame(values: Sequence[float], fields: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame(np.asarray(values).reshape(-1, len(fields)), list(fields), orient="row")


class _Rows:
    def __init__(self, rows: Iterable[Row], watch: Watch | None) -> None:
        self.stopped, self.has_news = False, True  # chores cost no virtual time, so they need no rest
        self.tally = WorkerCounts()
        self._rows, self._watch, self._watch_ns = iter(rows), watch, 0

    def step(self, schedule: Schedule, now_ns: int) -> bool:
        while schedule.wants_rows(now_ns):
            if row := next(self._rows, None):
                schedule.add(row)
            else:
                schedule.all_added = True
        if now_ns >= self._watch_ns:
            self.tally.in_flight, self._watch_ns = schedule.in_flight, now_ns + _WATCH_NS
            self.stopped = bool(self._watch and self._watch(self.tally, now_ns))
            self.tally.ttft_ns, self.tally.lateness_ns = [], []
        return False


class _Requests:
    def __init__(self, columns: Sequence[str]) -> None:
        self.tables: list[pa.Table] = []
        self._schema = pa.schema([REQUESTS.field(name) for name in columns])
        self._rows: list[dict[str, Any]] = []

    def add_request(self, columns: dict[str, Any]) -> None:
        self._rows.append(columns)
        if len(self._rows) == _ROWS_AT_A_TIME:
            self.finish()

    def is_pressing(self, now_ns: int) -> bool:
        return False

    def step(self, now_ns: int) -> bool:
        return False

    def finish(self) -> None:
        self.tables.append(pa.Table.from_struct_array(pa.array(self._rows, pa.struct(self._schema))))
        self._rows = []
