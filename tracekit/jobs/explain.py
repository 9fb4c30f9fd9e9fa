"""`explain`: why a run's slow requests were slow."""

from contextlib import nullcontext
from dataclasses import dataclass

from tracekit.analysis.explain.causes import explain_request, explain_run
from tracekit.analysis.explain.figures import ExplainFigures
from tracekit.analysis.explain.perfetto import is_timeline, write_timeline
from tracekit.analysis.explain.view import explain_view
from tracekit.analysis.render.result import Result
from tracekit.analysis.runs import read_run
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath, claim
from tracekit.common.units import Time
from tracekit.jobs.report import damage_named, narrowed, parse_slice
from tracekit.run.read import Run


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    figures: ExplainFigures


def explain(
    run: StrPath | Run,
    *,
    request: int | None = None,
    start: Time | None = None,
    end: Time | None = None,
    perfetto: StrPath | None = None,
    force: bool = False,
) -> Explanation:
    """Share out the time that the slowest tenth of the requests lost, or that one `request` lost.

    `start` and `end` are --from and --to: they keep the requests that were due between them. `perfetto` names a file
    for a timeline of the steps and of those requests.
    """
    time_slice = parse_slice(start, end)
    if time_slice and request is not None:
        raise InputError("--request names one request, and --from and --to choose among all. Leave out one of them.")
    run = run if isinstance(run, Run) else read_run(run)
    claimed = nullcontext() if perfetto is None else claim(perfetto, force=force, ours=is_timeline, inputs=[run.path])
    with claimed as timeline, damage_named(run):
        requests = run.requests.select("id", "measured", "due_ns", "planned_ns", "end_ns").collect()
        ids = narrowed(requests, time_slice).filter("measured")["id"]
        explained = explain_run(run, ids) if request is None else explain_request(run, request)
        if timeline:
            write_timeline(timeline, explained, ids if time_slice else requests["id"])
    figures = explained.figures
    if time_slice:
        figures["from_s"], figures["to_s"] = time_slice["from_s"], time_slice["to_s"]
    return Explanation(figures, explain_view(figures))
