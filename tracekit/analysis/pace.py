"""How long a run took, how much it got done a second, and how well it kept to the trace's schedule."""

from typing import TypedDict

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.metric_table import RATES
from tracekit.common.units import SECOND
from tracekit.run.schema import RunInfo

# Below this pace the server got noticeably less load than was asked for, and every command says so.
KEPT_PACE = 0.9
# The last turns of the longest sessions come on an empty server, and say little about the load before them.
_BULK = 0.9


class Speedup(TypedDict):
    asked: float | str | None
    achieved: float | None


def duration_s(requests: pl.DataFrame) -> float | None:
    """From the first request being due to the last end. Every rate is over this time."""
    first, last = requests.select(first=metrics.at_ns().min(), last=pl.col("end_ns").max()).row(0)
    return (last - first) / SECOND if last is not None and last > first else None


def finished_in_slice(requests: pl.DataFrame, to_s: float | None) -> tuple[pl.DataFrame, float | None]:
    """The requests that ended while a slice lasted, whenever they came, and how long it lasted.

    Its own requests would not do for a rate: behind a backlog, they end long after it.
    """
    first, last = requests.select(first=metrics.at_ns().filter("measured").min(), last=pl.max("end_ns")).row(0)
    last = last if to_s is None else min(last or first, round(to_s * SECOND))
    if last is None or last <= first:
        return requests.clear(), None
    return requests.filter(pl.col("end_ns").is_between(first, last, closed="right")), (last - first) / SECOND


def rates(requests: pl.DataFrame, seconds: float | None) -> dict[str, float | None]:
    """Each rate of the metric table, by name."""
    totals = metrics.without_batches(requests).select(rate.total for rate in RATES.values()).row(0, named=True)
    return {name: total / seconds if seconds and total is not None else None for name, total in totals.items()}


def pace(requests: pl.DataFrame) -> float | None:
    """The share of the schedule's speed that a run kept: 0.5 if its requests took twice as long to come due.

    Only a closed loop can fall behind, since its turns wait for replies. None where there is no schedule to keep.
    """
    return _speed_of(requests, "planned_ns")


def speedup(requests: pl.DataFrame, info: RunInfo) -> Speedup:
    """How many times faster than the trace the requests were asked to come, and came."""
    asked = None if info.options.get("concurrency") else info.options.get("speed")
    if info.has_schedule:
        kept = pace(requests)
        return {"asked": asked, "achieved": kept * asked if kept and isinstance(asked, int | float) else None}
    # Laps of --loop repeat the arrival times.
    return {"asked": asked, "achieved": None if info.options.get("loop") else _speed_of(requests, "arrival_ns")}


def _speed_of(requests: pl.DataFrame, schedule: str) -> float | None:
    times = pl.col(schedule, "due_ns")
    known = requests.select(times).drop_nulls()
    scheduled, took = known.select(metrics.percentile(times, _BULK) - times.min()).row(0)
    return scheduled / took if scheduled and took else None
