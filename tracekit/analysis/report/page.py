"""A run's HTML page. It leads from the verdict to the causes to single requests, and does not grow with the run."""

from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.intervals import Sample
from tracekit.analysis.render.page import write_page
from tracekit.analysis.render.view import Line, Table, View
from tracekit.analysis.report import over_time
from tracekit.analysis.report.culprits import culprit_tables, listed_requests, named_requests
from tracekit.analysis.report.figures import ReportFigures
from tracekit.analysis.report.sessions import session_charts
from tracekit.analysis.report.spread import distributions, prompt_charts
from tracekit.analysis.steps.find import find_steps
from tracekit.common.units import SECOND
from tracekit.run.read import Run


def write_report_page(
    path: Path, run: Run, requests: pl.DataFrame, gaps: Sample, figures: ReportFigures, view: View, *, with_text: bool
) -> None:
    requests = requests.drop_nulls("due_ns")
    measured = requests.filter("measured")
    if measured.is_empty():
        write_page(path, view, [])
        return
    ok = metrics.without_batches(measured).filter(metrics.is_ok())
    axis = over_time.time_axis(measured, figures)
    listed = listed_requests(measured, figures)
    linked = [*listed["id"], *named_requests(figures)]
    # The request that is to blame may have been sent before the slice began.
    in_sessions = requests.filter((pl.col("measured") | pl.col("id").is_in(linked)).any().over("session"))
    sessions, data = session_charts(in_sessions, run.chunks, linked, axis.range_s, with_text=with_text)
    charts = [
        *over_time.load_charts(axis, requests),
        *over_time.latency_charts(axis, metrics.without_batches(measured), figures),
        *over_time.step_charts(axis, find_steps(run)),
        *over_time.server_charts(axis, run.server),
        distributions(ok, gaps, figures),
        *prompt_charts(ok),
        *sessions,
    ]
    start_unix_ns = 0 if run.info.prediction else run.info.start_unix_ns  # virtual time has no time of day
    write_page(
        path,
        _after_the_verdicts(view, list(culprit_tables(listed, figures, start_unix_ns))),
        [chart for chart in charts if chart.figure["data"]],
        script=(files("tracekit.analysis.report") / "sessions.js").read_text("utf-8"),
        data=data | {"startUnixS": start_unix_ns / SECOND or None},
    )


def _after_the_verdicts(view: View, tables: list[Table]) -> View:
    parts = list(view.parts)
    place = next((at for at, part in enumerate(parts) if not isinstance(part, Line)), len(parts))
    return replace(view, parts=[*parts[:place], *tables, *parts[place:]])
