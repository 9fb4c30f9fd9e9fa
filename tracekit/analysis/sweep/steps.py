"""How one step of a sweep is judged, at its end and while it runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.phases import session_spans
from tracekit.analysis.report.figures import ReportFigures
from tracekit.analysis.slo import Slo, SloFigures, can_still_be_met, parse_slos
from tracekit.analysis.verdict.backlog import open_at
from tracekit.analysis.verdict.failures import MOST_FAILED
from tracekit.analysis.verdict.load import judge_load
from tracekit.common.units import SECOND

Outcome = Literal["passed", "failed", "client_behind"]

# A burst can still drain. A backlog that would outlast the schedule by half cannot.
_HOPELESS = 1.5


@dataclass(frozen=True)
class Step:
    level: float
    outcome: Outcome
    missed: list[str]  # what gave way: SLOs, the furthest past its limit first; `overloaded`, `errors` or `unproven`
    requests_per_s: float | None = None
    live_sessions: float | None = None


def _bounds_errors(slos: Sequence[Slo]) -> bool:
    """The user's own bound on failures replaces the usual one."""
    return any(slo.metric == "error_rate" for slo in slos)


def judge_step(level: float, report: ReportFigures, requests: pl.DataFrame) -> Step:
    """From a run's report and its measured requests."""
    missed = [slo["slo"] for slo in sorted(report["slos"], key=_overshoot, reverse=True) if not slo["met"]]
    if fault := _fault(report, has_missed=bool(missed)):
        missed.append(fault)
    outcome: Outcome = "failed" if missed else "passed"
    # SLOs count the client's lateness, so a pass stands. But requests that it failed to send were load not offered.
    if report["verdict"]["client"] == "behind" and (missed or report["client"]["own_failures"]):
        outcome = "client_behind"
    return Step(level, outcome, missed, report["throughput"]["requests_per_s"], _live_sessions(requests))


def _fault(report: ReportFigures, *, has_missed: bool) -> str | None:
    """What fails a step whatever its SLOs."""
    load = report["load"]
    if load["backlog"] == "growing":
        return "overloaded"
    if load["verdict"] in ("overloaded", "failing") and not _bounds_errors(
        parse_slos(s["slo"] for s in report["slos"])
    ):
        return "overloaded" if load["verdict"] == "overloaded" else "errors"
    if has_missed:
        return None
    if report["ended"] == "error_rate" or not report["requests"]["ok"]:
        return "errors"
    if report["ended"] == "stopped":
        return "overloaded"
    return "unproven" if load["backlog"] == "unknown" else None


def _overshoot(slo: SloFigures) -> float:
    value, limit = slo["value"], slo["limit"]
    return math.inf if value is None else max(value, limit) / max(min(value, limit), 1e-9)


def _live_sessions(requests: pl.DataFrame) -> float | None:
    """The mean while sessions were still starting, think time included."""
    starts, ends = session_spans(requests)
    return float(open_at(starts, ends, np.linspace(starts.min(), starts.max(), 1000)).mean()) if len(starts) else None


def has_clearly_failed(ended: pl.DataFrame, slos: Sequence[Slo], total: int, schedule_ns: float | None) -> bool:
    """Whether a run of `total` requests is past saving, from those that have ended."""
    measured, to_come = ended.filter("measured"), total - ended.height
    if not can_still_be_met(measured, slos, to_come):
        return True
    if not _bounds_errors(slos) and measured.select(metrics.is_lost().sum()).item() > MOST_FAILED * total:
        return True
    if schedule_ns is None or judge_load(ended).backlog != "growing":
        return False
    # The server has been full for the later half of the time, so that half shows the most that it can do.
    ends = ended["end_ns"].drop_nulls().to_numpy()
    now_ns = float(ends.max())
    per_s = np.count_nonzero(ends > now_ns / 2) / (now_ns / 2 / SECOND)
    return bool(now_ns + to_come / per_s * SECOND > _HOPELESS * schedule_ns)
