"""The object that `sweep --json` prints. docs/sweep.md says what each key means."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypedDict, cast

from tracekit.analysis.intervals import Distribution
from tracekit.analysis.metric_table import HEADLINES, SHARES
from tracekit.analysis.pace import Speedup
from tracekit.analysis.report.figures import Costs, ReportFigures, RequestCounts, Throughput, Verdicts
from tracekit.analysis.slo import SloFigures
from tracekit.analysis.sweep.search import bracket
from tracekit.analysis.sweep.steps import Outcome, Step
from tracekit.run.schema import Ending


class StepFigures(TypedDict):
    """How the step was judged, and the main figures of its report."""

    level: float
    outcome: Outcome
    missed: list[str]
    requests_per_s: float | None
    live_sessions: float | None
    run: str
    ended: Ending
    verdict: Verdicts
    requests: RequestCounts
    ttft_ms: Distribution
    tpot_ms: Distribution
    e2e_ms: Distribution
    error_rate: float | None
    invalid_rate: float | None
    cache_hit_ratio: float | None
    throughput: Throughput
    cost: Costs | None
    speedup: Speedup
    slos: list[SloFigures]


class SweepPrediction(TypedDict):
    """Of a sweep on a twin. It is trusted if the steps on both sides of the limit are."""

    twin: str
    trusted: bool
    reasons: list[str]


class SweepFigures(TypedDict):
    sweep: str
    by: str
    slos: list[str]
    simulated: bool
    prediction: SweepPrediction | None
    started_from: float | None  # the twin's limit, in a real sweep that began there
    finished: bool
    best: float | None
    best_step: StepFigures | None
    limit: float | None
    limited_by: str | None
    steps: list[StepFigures]


class SweepPlan(TypedDict):
    """What `sweep --dry-run --json` prints. The times are of sending, and null where the server sets the pace."""

    by: str
    first_level: float
    highest_level: float
    most_steps: int
    first_step_s: float | None
    most_s: float | None


_FROM_REPORT = (
    *("run", "ended", "verdict", "requests", "throughput", "cost", "speedup", "slos"),
    *(latency.key for latency in HEADLINES),
    *(name for name, share in SHARES.items() if share.judged),
)


def _step_figures(step: Step, report: Mapping[str, Any]) -> StepFigures:
    return cast(StepFigures, asdict(step) | {name: report[name] for name in _FROM_REPORT})


def _prediction(reports: Sequence[ReportFigures]) -> SweepPrediction | None:
    predictions = [report["prediction"] for report in reports if report["prediction"]]
    if not predictions:
        return None
    # The steps give the same reasons with other numbers, so those of one are enough.
    reasons = next((each["reasons"] for each in predictions if not each["trusted"]), [])
    return {"twin": predictions[0]["twin"], "trusted": all(each["trusted"] for each in predictions), "reasons": reasons}


def sweep_figures(
    folder: str,
    by: str,
    slos: Sequence[str],
    done: Sequence[tuple[Step, ReportFigures]],
    *,
    finished: bool,
    started_from: float | None = None,
) -> SweepFigures:
    """`done` has each step with its run's report."""
    steps = {step.level: _step_figures(step, report) for step, report in sorted(done, key=lambda each: each[0].level)}
    best, limit = bracket([step for step, _ in done], inverse=by == "replicas")
    return {
        "sweep": folder,
        "by": by,
        "slos": list(slos),
        "simulated": any(report["simulated"] for _, report in done),
        "prediction": _prediction([report for step, report in done if step in (best, limit)]),
        "started_from": started_from,
        "finished": finished,
        "best": best.level if best else None,
        "best_step": steps[best.level] if best else None,
        "limit": limit.level if limit else None,
        "limited_by": ("client" if limit.outcome == "client_behind" else limit.missed[0]) if limit else None,
        "steps": list(steps.values()),
    }
