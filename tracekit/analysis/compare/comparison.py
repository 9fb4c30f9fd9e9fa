"""Each side against the first, as the object that `compare --json` prints."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from string import ascii_uppercase

import polars as pl

from tracekit.analysis.compare.figures import (
    CONFIDENCE,
    FLOORS,
    SHARES,
    THROUGHPUTS,
    Change,
    Estimate,
    change_in,
    estimator,
)
from tracekit.analysis.compare.gates import Gate
from tracekit.analysis.compare.remarks import Remark, conduct_of, remarks_on
from tracekit.analysis.compare.sides import WHOLE_ENDINGS, Side, setup_differences
from tracekit.analysis.groups import split
from tracekit.analysis.report.summary import Figures

LABELS = ascii_uppercase
MEDIANS = ("ttft_p50", "tpot_p50", "e2e_p50")
_LATENCIES = (
    *("ttft_p50", "ttft_p90", "ttft_p99", "tpot_p50", "tpot_p90", "tpot_p99"),
    *("itl_p99", "e2e_p50", "e2e_p90", "e2e_p99", "e2e_mean"),
)
_MOST_GROUPS = 30

Paired = list[list[pl.DataFrame]]
"""By side and then by run, as `compare_sides.pair` gives them."""


def compare_sides(
    sides: Sequence[Side],
    paired: Paired,
    *,
    floor: float | None = None,
    by: str | None = None,
    gates: Sequence[Gate] = (),
) -> Figures:
    # Under a schedule, throughput is the trace's and no merit of the server's.
    throughputs = () if any(run.scheduled for side in sides for run in side.runs) else THROUGHPUTS
    shown = (*_LATENCIES, *throughputs, *SHARES)
    estimates = _estimates(sides, paired, [*shown, *(gate.figure for gate in gates)])
    groups = _groups(sides, paired, by) if by else []
    conducts = [conduct_of(*each) for each in zip(sides, LABELS, paired, strict=False)]
    comparisons = []
    for at, other in enumerate(conducts[1:], 1):
        remarks = [*remarks_on(conducts[0], other), *remarks_on(other, conducts[0])]
        unit = "run" if min(len(sides[0].runs), len(sides[at].runs)) > 1 else "block"
        least = floor or FLOORS[unit]
        changes = _changes(estimates[0], estimates[at], least, remarks)
        is_whole = all(run.ended in WHOLE_ENDINGS for run in sides[0].runs + sides[at].runs)
        comparisons.append(
            {
                "side": other.label,
                "verdict": _verdict({name: changes[name] for name in shown}),
                "unit": unit,
                "floor": least,
                "figures": _described(changes),
                "remarks": list(map(asdict, remarks)),
                "groups": [
                    {"label": label, "requests": size, "figures": _described(_changes(of[0], of[at], least, remarks))}
                    for label, size, of in groups
                ],
                "gates": [_checked(gate, changes[gate.figure], is_whole) for gate in gates],
            }
        )
    return {
        "sides": [
            {"label": label, "path": side.path, "runs": len(side.runs), "simulated": side.simulated}
            for label, side in zip(LABELS, sides, strict=False)
        ],
        "paired_requests": paired[0][0].height,
        "confidence": CONFIDENCE,
        "setup_differences": setup_differences(sides),
        "by": by,
        "comparisons": comparisons,
    }


Estimates = Mapping[str, Sequence[Estimate | None]]
"""For each figure, one from each of a side's runs."""


def _estimates(sides: Sequence[Side], paired: Paired, figures: Sequence[str]) -> list[Estimates]:
    found: list[Estimates] = []
    for side, frames in zip(sides, paired, strict=True):
        runs = [estimator(rows, run.measured, run.chunks) for run, rows in zip(side.runs, frames, strict=True)]
        found.append({figure: [estimate(figure) for estimate in runs] for figure in dict.fromkeys(figures)})
    return found


def _groups(sides: Sequence[Side], paired: Paired, by: str) -> list[tuple[str, int, list[Estimates]]]:
    """The first replay decides each request's group, so that a group is the same requests on every side."""
    replays = [frames[0] for side, frames in zip(sides, paired, strict=True) if not side.runs[0].recorded]
    groups = split((replays or paired[0])[0].with_row_index("row"), by)
    largest = set(sorted(groups, key=lambda label: -groups[label].height)[:_MOST_GROUPS])
    places = {label: rows["row"].sort() for label, rows in groups.items() if label in largest}
    return [
        (label, len(rows), _estimates(sides, [[frame[rows] for frame in frames] for frames in paired], MEDIANS))
        for label, rows in places.items()
    ]


def _changes(baseline: Estimates, other: Estimates, floor: float, remarks: Sequence[Remark]) -> dict[str, Change]:
    withheld = {"worse" if remark.side == LABELS[0] else "better" for remark in remarks if remark.withholds}
    changes = {figure: change_in(figure, baseline[figure], other[figure], floor) for figure in baseline}
    return {
        figure: replace(change, word="cannot tell") if change.word in withheld and figure not in SHARES else change
        for figure, change in changes.items()
    }


def _verdict(changes: Mapping[str, Change]) -> str:
    """The hit ratio explains a change and is none itself, so it has no say."""
    words = {change.word for figure, change in changes.items() if figure != "cache_hit_ratio"}
    if found := words & {"better", "worse"}:
        return found.pop() if len(found) == 1 else "mixed"
    medians = {changes[figure].word for figure in MEDIANS if changes[figure].change is not None}
    return "no real difference" if medians == {"no real difference"} else "cannot tell"


def _described(changes: Mapping[str, Change]) -> Figures:
    """JSON prints infinity as null, so `infinite` tells it from unknown."""
    described = {figure: asdict(change) for figure, change in changes.items()}
    return {
        figure: fields | {"infinite": [name for name, value in fields.items() if value == math.inf]}
        for figure, fields in described.items()
        if fields["baseline"] is not None or fields["value"] is not None
    }


def _checked(gate: Gate, change: Change, is_whole: bool) -> Figures:
    """A gate that cannot be checked fails, or a broken run would pass CI."""
    tripped = gate.is_tripped(change) if is_whole else None
    return {"condition": gate.text, "figure": gate.figure, "failed": tripped is not False, "known": tripped is not None}
