"""`compare`: which set-up is better, and how sure that is."""

from collections.abc import Iterable, Sequence

import polars as pl

from tracekit.analysis.compare.charts import compare_charts
from tracekit.analysis.compare.comparison import LABELS, compare_sides
from tracekit.analysis.compare.figures import CompareFigures
from tracekit.analysis.compare.gates import parse_gates
from tracekit.analysis.compare.sides import open_side, pair
from tracekit.analysis.compare.view import compare_view
from tracekit.analysis.groups import check_grouping
from tracekit.analysis.metric_table import Gpus
from tracekit.analysis.render.page import claim_page, write_page
from tracekit.analysis.render.result import Result
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.common.units import Factor, parse_factor


class Comparison(Result):
    figures: CompareFigures

    @property
    def exit_status(self) -> int:
        """1 if a gate failed."""
        return int(any(gate["failed"] for side in self.figures["comparisons"] for gate in side["gates"]))


def compare(
    *sides: StrPath,
    by: str | None = None,
    fail_if: str | Iterable[str] | None = (),
    floor: Factor | None = None,
    gpus: int | Sequence[int] | None = None,
    gpu_cost: float | None = None,
    html: StrPath | None = None,
    force: bool = False,
) -> Comparison:
    """Hold each side against the first. A side is a run, a folder of repeated runs, or a recorded trace.

    `gpus` is one count for all sides, or one for each.
    """
    if not 2 <= len(sides) <= len(LABELS):
        raise InputError(f"compare takes from 2 to {len(LABELS)} sides, the baseline first: tracekit compare A B")
    gates = parse_gates(fail_if)
    check_grouping(by)
    least = None if floor is None else parse_factor(floor, "--floor")
    if least and least >= 1:
        raise InputError("--floor is a share under 100%. Write it like 5% or 0.05.")
    hardware = _hardware(gpus, gpu_cost, len(sides))
    with claim_page(html, force=force, inputs=sides) as page:
        try:
            opened = list(map(open_side, sides, hardware))
            paired = pair(opened)
            figures = compare_sides(opened, paired, floor=least, by=by, gates=gates)
        except pl.exceptions.PolarsError as error:
            raise InputError('A side has a damaged part. "tracekit report" on each run finds which.') from error
        view = compare_view(figures)
        if page:
            write_page(page, view, list(compare_charts(opened, paired)))
    return Comparison(figures, view)


def _hardware(gpus: int | Sequence[int] | None, gpu_cost: float | None, sides: int) -> list[Gpus]:
    counts = list(gpus) if isinstance(gpus, Sequence) else [gpus]
    if len(counts) not in (1, sides):
        raise InputError(f"--gpus: give it once for all sides, or once for each of the {sides}.")
    if counts != [None] and gpu_cost is None:
        raise InputError("--gpus counts the GPUs that --gpu-cost prices. Add that, or leave both out.")
    return [Gpus(count, gpu_cost) for count in counts * (sides // len(counts))]
