"""Each side against the first.

Every figure is taken over the same requests on both sides, and a failed request is infinitely slow. A figure changed if
it moved past the floor in a way that noise does not explain. A side is better only if some figure is, none measured
much worse, and that would hold even if every request that it left unmeasured had failed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from string import ascii_uppercase
from typing import cast

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.compare.changes import CONFIDENCE, ENOUGH_RUNS, FLOOR, REPEATED_FLOOR, Change, Runs, change_in
from tracekit.analysis.compare.estimates import Estimator, latency_estimate
from tracekit.analysis.compare.figures import ChangeFigures, CompareFigures, GateFigures, RemarkFigures, SideComparison
from tracekit.analysis.compare.gates import Gate
from tracekit.analysis.compare.groups import paired_groups
from tracekit.analysis.compare.remarks import Conduct, Remark, conduct_of, remarks_on
from tracekit.analysis.compare.sides import WHOLE_ENDINGS, Paired, Side, pair, setup_differences
from tracekit.analysis.compare.verdict import MEDIANS, Changes, verdict_on, verdict_words, without_small_gains
from tracekit.analysis.explain.changes import CauseChange, cause_changes
from tracekit.analysis.metric_table import COSTS, JUDGED, RATES, SHARES, Latency
from tracekit.analysis.replies import agreements

LABELS = ascii_uppercase

Estimates = Mapping[str, Runs]
"""For each figure, one from each of a side's runs."""


@dataclass(frozen=True)
class _Measured:
    """One side's figures, over all paired requests and in each group."""

    side: Side
    paired: list[pl.DataFrame]
    conduct: Conduct
    estimates: Estimates
    groups: dict[str, tuple[int, Estimates]]


def compare_sides(
    sides: Sequence[Side],
    paired: Paired,
    *,
    floor: float | None = None,
    by: str | None = None,
    gates: Sequence[Gate] = (),
) -> CompareFigures:
    shown = _shown(sides)
    figures = list(dict.fromkeys([*shown, *(gate.figure for gate in gates)]))
    groups = paired_groups(sides, paired, by) if by else {}
    baseline, *others = (
        _Measured(
            side,
            paired[at],
            conduct_of(side, LABELS[at], paired[at]),
            _estimates(side, paired[at], figures),
            {label: (rows[0][0].height, _estimates(side, rows[at], MEDIANS)) for label, rows in groups.items()},
        )
        for at, side in enumerate(sides)
    )
    return {
        "sides": [
            {
                "label": label,
                "path": side.path,
                "runs": len(side.runs),
                "simulated": side.simulated,
                "predicted": side.predicted,
            }
            for label, side in zip(LABELS, sides, strict=False)
        ],
        "paired_requests": paired[0][0].height,
        "confidence": CONFIDENCE,
        "setup_differences": setup_differences(sides),
        "by": by,
        "comparisons": [_against(baseline, other, shown, floor, gates) for other in others],
    }


def _shown(sides: Sequence[Side]) -> list[str]:
    # Under a schedule, throughput is the trace's and no merit of the server's.
    has_schedule = any(run.scheduled for side in sides for run in side.runs)
    return [
        *(f"{name}_{statistic}" for name, latency in JUDGED.items() for statistic in latency.compared),
        *(() if has_schedule else RATES),
        *COSTS,
        *(name for name, share in SHARES.items() if share.judged),
    ]


def _estimates(side: Side, paired: list[pl.DataFrame], figures: Sequence[str]) -> Estimates:
    runs = [
        Estimator(rows, run.measured, run.chunks, side.hardware.cost_per_hour(run.servers))
        for run, rows in zip(side.runs, paired, strict=True)
    ]
    return {figure: [estimate(figure) for estimate in runs] for figure in figures}


def _changes(baseline: Estimates, other: Estimates, floor: float) -> dict[str, Change]:
    typical_ms = min((run.value for side in (baseline, other) for run in side["e2e_p50"] if run), default=math.inf)
    return {figure: change_in(figure, baseline[figure], other[figure], floor, typical_ms) for figure in baseline}


def _against(
    baseline: _Measured, other: _Measured, shown: Sequence[str], floor: float | None, gates: Sequence[Gate]
) -> SideComparison:
    label, repeats = other.conduct.label, min(len(baseline.side.runs), len(other.side.runs))
    least = floor or (REPEATED_FLOOR if repeats >= ENOUGH_RUNS else FLOOR)
    remarks = [*remarks_on(baseline.conduct, other.conduct), *remarks_on(other.conduct, baseline.conduct)]
    changes = _changes(baseline.estimates, other.estimates, least)
    deciding = {figure: changes[figure] for figure in shown}
    if verdict_on(deciding, had_it_easier=False) == "better":
        at_worst = _with_unmeasured_as_failed(baseline, other, least)
        if verdict_on(deciding | at_worst, had_it_easier=False) != "better":
            words = f"{label} lacks times that A has, and would not be better if those requests had failed."
            remarks.append(Remark(label, "unmeasured", words, withholds=True))
    had_it_easier = any(remark.withholds and remark.side == label for remark in remarks)

    def judged(measured: Changes) -> Changes:
        return without_small_gains(measured) if had_it_easier else measured

    verdict = verdict_on(judged(deciding), had_it_easier=had_it_easier)
    is_whole = all(run.ended in WHOLE_ENDINGS for run in baseline.side.runs + other.side.runs)
    return {
        "side": label,
        "verdict": verdict,
        "words": verdict_words(label, verdict, judged(deciding)),
        "unit": "run" if repeats > 1 else "block",
        "floor": least,
        "figures": _described(judged(changes)),
        "agreement": agreements(baseline.paired, other.paired),
        "causes": _causes(baseline.side, other.side) if verdict in ("better", "worse", "mixed") else None,
        "remarks": [cast(RemarkFigures, asdict(remark)) for remark in remarks],
        "groups": [
            {
                "label": name,
                "requests": size,
                "figures": _described(judged(_changes(own, other.groups[name][1], least))),
            }
            for name, (size, own) in baseline.groups.items()
        ],
        "gates": [_checked(gate, changes[gate.figure], is_whole) for gate in gates],
    }


def _causes(baseline: Side, other: Side) -> list[CauseChange] | None:
    return cause_changes(baseline.why_slow, other.why_slow) if baseline.why_slow and other.why_slow else None


def _with_unmeasured_as_failed(baseline: _Measured, other: _Measured, floor: float) -> dict[str, Change]:
    """The latencies over every request that the baseline measured, whether or not the other side did."""
    ours = pair([baseline.side])[0]
    theirs = [
        ours[0].select("id").join(run.measured, on="id", how="left", maintain_order="left") for run in other.side.runs
    ]
    before: dict[str, Runs] = {}
    after: dict[str, Runs] = {}
    for latency in JUDGED.values():
        if latency.per != "request" or not latency.compared:
            continue
        known = [rows.select(latency.user_ms).to_series() for rows in ours]
        assumed = [rows.select(_or_failed(latency, known[0].is_finite())).to_series() for rows in theirs]
        for statistic in latency.compared:
            figure = f"{latency.name}_{statistic}"
            before[figure] = [latency_estimate(times, statistic) for times in known]
            after[figure] = [latency_estimate(times, statistic) for times in assumed]
    return _changes(before, after, floor)


def _or_failed(latency: Latency, is_expected: pl.Series) -> pl.Expr:
    has_none = (metrics.is_ok() & latency.worst_ms.is_null()).fill_null(False)  # as a reply of one token has no TPOT
    return pl.coalesce(latency.user_ms, pl.when(pl.lit(is_expected) & ~has_none).then(math.inf))


def _described(changes: Changes) -> dict[str, ChangeFigures]:
    return {
        figure: {
            "baseline": change.baseline,
            "value": change.value,
            "change": change.change,
            "interval": change.interval,
            "word": change.word,
            "doubtful": change.doubtful and change.word != "worse",
            "infinite": [name for name in ("baseline", "value", "change") if getattr(change, name) == math.inf],
        }
        for figure, change in changes.items()
        if change.baseline is not None or change.value is not None
    }


def _checked(gate: Gate, change: Change, is_whole: bool) -> GateFigures:
    """A gate that cannot be checked fails, or a broken run would pass CI."""
    tripped = gate.is_tripped(change) if is_whole else None
    return {"condition": gate.text, "figure": gate.figure, "failed": tripped is not False, "known": tripped is not None}
