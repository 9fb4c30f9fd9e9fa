"""Which causes cost the slow requests more, or less, in one set of runs than in another."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

from tracekit.analysis.explain.figures import CAUSES, Cause, WhySlow
from tracekit.common.units import MS, format_time

# A cause has changed if its time is this many times the other side's, by more than anyone notices, and by a fair
# part of all the time that the slower side lost.
_LEAST_FACTOR, _LEAST_MS, _LEAST_SHARE = 1.5, 100, 0.15


class CauseChange(TypedDict):
    """The mean time that a slow request lost to the cause. It is 0 in a calm run."""

    cause: Cause
    before_ms: float
    after_ms: float


def cause_changes(before: Sequence[WhySlow], after: Sequence[WhySlow]) -> list[CauseChange] | None:
    """Largest first. None if some run's steps cannot be seen."""
    if any(run["finding"] == "cannot_see_steps" for run in (*before, *after)):
        return None
    was, now = _lost_ms(before), _lost_ms(after)
    least_ms = max(_LEAST_MS, _LEAST_SHARE * max(sum(was.values()), sum(now.values())))
    changes: list[CauseChange] = []
    for cause in CAUSES:
        low, high = sorted([was[cause], now[cause]])
        if high >= _LEAST_FACTOR * low and high - low >= least_ms:
            changes.append({"cause": cause, "before_ms": was[cause], "after_ms": now[cause]})
    return sorted(changes, key=lambda change: -abs(change["after_ms"] - change["before_ms"]))


def changes_words(changes: Sequence[CauseChange]) -> str:
    def amount(ms: float) -> str:
        return format_time(ms * MS) if ms else "none"

    listed = (f"{each['cause']} from {amount(each['before_ms'])} to {amount(each['after_ms'])}" for each in changes)
    return f"The time that a slow request lost changed: {', '.join(listed)}."


def _lost_ms(runs: Sequence[WhySlow]) -> dict[Cause, float]:
    by_run = [{each["cause"]: each["lost_ms"] for each in run["causes"]} for run in runs]
    return {cause: fmean(lost.get(cause, 0.0) for lost in by_run) for cause in CAUSES}
