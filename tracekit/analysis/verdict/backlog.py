"""The backlog, which is the overdue requests that are still waiting, and whether it ran away."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

Times = NDArray[np.float64]

# Fewer overdue requests than this are no backlog: any queue holds a few, and a few may simply hang.
LEAST_BACKLOG = 8
# A queue that keeps up rises and falls, and ends anywhere within its usual swing.
_SWINGS = 2
# A delay counts from this share of the run's length, which is what a load 2% over capacity builds.
_LEAST_SHARE_OF_RUN = 0.02
# A trace may happen to end in a burst. So the climb and its drain must last this share of the run.
_LASTING_SHARE_OF_RUN = 0.2
# A delay this long counts in a run of any length, so that a long run cannot hide a bad end.
_ALWAYS_LONG_S = 120
# A batch that grew to suit the load, and stayed, is slower but keeps up. A queue that runs away nearly doubles in
# the later half of its climb, so this much leaves room for noise.
_STILL_CLIMBING = 1.2
# The climb is taken to begin where the delay was last under this share of its final size.
_FOOT = 0.1
# A load 10% over capacity delays the median request by this share of the run.
_MOSTLY_SHARE_OF_RUN = 0.05


def open_at(starts: Times, ends: Times, times: Times) -> NDArray[np.int64]:
    """How many of the spans hold each of the times."""
    return np.searchsorted(np.sort(starts), times, "right") - np.searchsorted(np.sort(ends), times, "right")


@dataclass(frozen=True)
class Backlog:
    """The spans of time in which requests were overdue, in the order in which they began."""

    since: Times
    until: Times

    @classmethod
    def of(cls, rows: pl.DataFrame, overdue: str = "overdue", by: float = np.inf) -> "Backlog":
        """Of the requests of a timeline that were wanted `by` then. `overdue` may name its column `at_worst`."""
        until = pl.col("until") + pl.col(overdue) - pl.col("overdue")
        late = rows.lazy().filter(pl.col(overdue) > 0, pl.col("wanted") <= by)
        spans = late.select(since=until - pl.col(overdue), until=until).sort("since").collect()
        return cls(spans["since"].to_numpy(), spans["until"].to_numpy())

    def delay_at(self, times: Times) -> Times:
        """The backlog's delay: for how long its LEAST_BACKLOG oldest requests had all been overdue.

        Looking at the oldest finds one slow replica among healthy ones, whether or not anything names it.
        """
        # Place by place, the latest `until` so far, then the second latest, and so on.
        others = self.until
        latest = np.maximum.accumulate(others)
        for _ in range(LEAST_BACKLOG - 1):
            others = np.minimum(others, np.r_[-np.inf, latest][:-1])
            latest = np.maximum.accumulate(others)
        first_with_enough = np.searchsorted(latest, times, "right")
        delays: Times = np.maximum(times - np.r_[self.since, np.inf][first_with_enough], 0)
        return delays

    @property
    def turning_points(self) -> Times:
        """The delay grows with the clock and drops when a request leaves, so these hold all its peaks and troughs."""
        return np.sort(np.r_[self.since, np.nextafter(self.until, -np.inf), self.until])


@dataclass(frozen=True)
class Arrivals:
    """When a run's requests came. Its load ends at each of `ends`: the last new session, and the last request."""

    first: float
    ends: tuple[float, ...]

    @classmethod
    def of(cls, rows: pl.DataFrame) -> "Arrivals":
        starts = rows["start"].to_numpy()
        # Once no new session comes the load tapers off, and any backlog drains.
        tapers = np.flatnonzero(rows["opens_session"].to_numpy())[-1:]
        ends = {starts[-1], *starts[tapers[tapers > len(starts) / 2]]}
        return cls(float(starts[0]), tuple(sorted(map(float, ends))))

    @property
    def length_s(self) -> float:
        """Without the taper."""
        return self.ends[0] - self.first

    @property
    def long_delay_s(self) -> float:
        return _MOSTLY_SHARE_OF_RUN * self.length_s


def final_delay(rows: pl.DataFrame, end: float, overdue: str = "overdue") -> float:
    """How long the backlog's delay became for the requests that were there at `end`."""
    backlog = Backlog.of(rows, overdue, by=end)
    times = backlog.turning_points
    return float(backlog.delay_at(times[times >= end]).max(initial=0))


def ran_away(rows: pl.DataFrame, first: float, end: float, overdue: str = "overdue") -> bool:
    """Whether at `end` the delay was long, still climbing, and well over anything that the server had worked off.

    With `at_worst`, each comparison takes the requests that were not timed at whatever makes it true.
    """
    final = final_delay(rows, end, overdue)
    if final <= min(_LEAST_SHARE_OF_RUN * (end - first), _ALWAYS_LONG_S):
        return False
    seen = Backlog.of(rows)
    times = seen.turning_points
    times = np.r_[first, times[times < end], end]
    delays, final_seen = seen.delay_at(times), final
    highest = np.maximum.accumulate(delays)
    if overdue != "overdue":
        delays, final_seen = Backlog.of(rows, overdue).delay_at(times), final_delay(rows, end)
    worked_off = (highest - delays).max()
    foot = times[delays <= _FOOT * final_seen].max(initial=first)
    halfway = highest[np.searchsorted(times, (foot + end) / 2, "right") - 1]
    lasts = end - foot + final > _LASTING_SHARE_OF_RUN * (end - first) or final > _ALWAYS_LONG_S
    return bool(lasts and final > _SWINGS * worked_off and final > _STILL_CLIMBING * halfway)


def held_most(rows: pl.DataFrame, arrivals: Arrivals, overdue: str = "overdue") -> bool:
    """Whether most requests sat in a long backlog, even one that drained when the trace went quiet."""
    # A fuller batch slows a whole reply, but is no reason for its first token to be late.
    unseen = pl.col(overdue) if overdue == "at_worst" else pl.lit(0)
    queued = pl.coalesce(pl.col("queued") + pl.col(overdue) - pl.col("overdue"), unseen)
    in_queue = queued > pl.coalesce("allowed_wait", "allowed").clip(arrivals.long_delay_s)
    is_held = in_queue | (pl.col(overdue) > pl.col("allowed").clip(arrivals.long_delay_s))
    held: int = rows.select(is_held.sum()).item()
    return held > rows.height / 2 and held >= 2 * LEAST_BACKLOG
