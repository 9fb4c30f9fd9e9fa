"""The search for the highest load that a server bears: how a step is judged, and which level comes next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from tracekit.analysis.phases import session_spans
from tracekit.analysis.report.summary import Figures
from tracekit.analysis.slo import Slo, check_slos
from tracekit.analysis.verdict.backlog import open_at
from tracekit.analysis.verdict.load import judge_load
from tracekit.common.units import SECOND

Outcome = Literal["passed", "failed", "client_behind"]

# These strides and the halving after them find any limit from 1/128 to 128 times the start, to 10%, in 8 steps.
_STRIDES = (4, 8, 4)
_STEPS, _CLOSE, _CLOSE_ENOUGH = 8, 1.05, 1.1
_LEAST_GAIN = 1.05


@dataclass(frozen=True)
class Step:
    level: float
    outcome: Outcome
    missed: list[str]  # what gave way, the furthest past its limit first
    requests_per_s: float | None = None
    live_sessions: float | None = None


@dataclass(frozen=True)
class Levels:
    start: float
    least: float
    most: float
    whole: bool = False  # as a concurrency is


def judge_step(level: float, report: Figures, requests: pl.DataFrame) -> Step:
    """From a run's report and its measured requests."""
    missed = [slo["slo"] for slo in sorted(report["slos"], key=_overshoot, reverse=True) if not slo["met"]]
    if report["verdict"]["load"] == "overloaded":
        missed.append("overloaded")
    if not missed and (report["ended"] in ("stopped", "error_rate") or not report["requests"]["ok"]):
        missed.append("overloaded" if report["ended"] == "stopped" else "errors")
    outcome: Outcome = "failed" if missed else "passed"
    # SLOs count the client's lateness, so a pass stands. But requests that it failed to send were load not offered.
    if report["verdict"]["client"] == "behind" and (missed or report["client"]["own_failures"]):
        outcome = "client_behind"
    return Step(level, outcome, missed, report["throughput"]["requests_per_s"], _live_sessions(requests))


def _overshoot(slo: Figures) -> float:
    value, limit = slo["value"], slo["limit"]
    return math.inf if value is None else max(value, limit) / max(min(value, limit), 1e-9)


def _live_sessions(requests: pl.DataFrame) -> float | None:
    """The mean while sessions were still starting, think time included."""
    starts, ends = session_spans(requests)
    return float(open_at(starts, ends, np.linspace(starts.min(), starts.max(), 1000)).mean()) if len(starts) else None


def bracket(steps: Sequence[Step]) -> tuple[Step | None, Step | None]:
    """The highest step that passed, and the lowest above it."""
    ordered = sorted(steps, key=lambda step: step.level)
    best = next((step for step in reversed(ordered) if step.outcome == "passed"), None)
    return best, next((step for step in ordered if best is None or step.level > best.level), None)


def next_level(steps: Sequence[Step], levels: Levels) -> float | None:
    """None once the search is over."""
    best, limit = bracket(steps)
    stride = _STRIDES[min(len(steps), len(_STRIDES)) - 1]
    if best and limit:
        if limit.level / best.level <= (_CLOSE if len(steps) < _STEPS else _CLOSE_ENOUGH):
            return None
        level = math.sqrt(best.level * limit.level)
    elif best:
        if not levels.whole and _has_levelled_off(steps):
            return None
        level = min(best.level * stride, max(levels.most, best.level))
    elif limit:
        level = max(limit.level / stride, min(levels.least, limit.level))
    else:
        return levels.start
    level = round(level) if levels.whole else float(f"{level:.3g}")
    return None if any(step.level == level for step in steps) else level


def _has_levelled_off(steps: Sequence[Step]) -> bool:
    """A closed loop goes no faster than its replies, however high the speed."""
    before, after = ([None, *(step.requests_per_s for step in steps)])[-2:]
    return bool(before and after and after < _LEAST_GAIN * before)


def has_clearly_failed(ended: pl.DataFrame, slos: Sequence[Slo], total: int, schedule_ns: float | None) -> bool:
    """Whether a run of `total` requests is past saving, from those that have ended."""
    measured = ended.filter("measured")
    instant = {name: 0 for name in ended.columns if name.endswith("_ns")}
    perfect = pl.DataFrame({**instant, "status": "ok", "output_tokens": 2, "first_chunk_tokens": 1})
    to_come = perfect[np.zeros(max(total - ended.height, 1), np.int64)]
    at_best = pl.concat([measured, to_come], how="diagonal_relaxed")
    if not all(result.met for result in check_slos(at_best, [slo for slo in slos if slo.metric != "itl"])):
        return True
    if schedule_ns is None or not (sustained := judge_load(ended).sustained_per_s):
        return False
    # A burst can still drain. A backlog that would outlast the schedule by half cannot.
    now_ns: int = ended.select(pl.col("end_ns").max()).item()
    return now_ns + (total - ended.height) / sustained * SECOND > 1.5 * schedule_ns
