"""`report`: what a run's numbers mean. `load_run`: the same run, for questions of your own."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack, overload

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.groups import check_grouping
from tracekit.analysis.history.charts import history_charts
from tracekit.analysis.history.figures import HistoryFigures
from tracekit.analysis.history.read import read_history
from tracekit.analysis.history.view import history_table, history_view
from tracekit.analysis.intervals import chunk_sample_of
from tracekit.analysis.loaded import LoadedRun, LoadedRuns
from tracekit.analysis.metric_table import Gpus
from tracekit.analysis.render.page import claim_page, write_page
from tracekit.analysis.render.result import Result
from tracekit.analysis.render.view import to_csv
from tracekit.analysis.report.figures import ReportFigures, TimeSlice
from tracekit.analysis.report.page import write_report_page
from tracekit.analysis.report.rows import report_table
from tracekit.analysis.report.summary import summarize
from tracekit.analysis.report.view import report_view
from tracekit.analysis.runs import find_runs, read_run, with_stream_columns
from tracekit.analysis.slo import parse_slos
from tracekit.analysis.steps.find import with_replicas
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.common.units import SECOND, Time, format_time, parse_time
from tracekit.run.read import Run

_NOT_ANALYSED = ("worker", "response_id", "finish_reason", "upload_end_ns")


@dataclass(frozen=True, repr=False)
class Report(Result):
    """It stands for its run's folder wherever a path is taken, as in `compare(before, after)`."""

    figures: ReportFigures
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def exit_status(self) -> int:
        """1 if an SLO was missed or no request succeeded."""
        return 0 if self.figures["requests"]["ok"] and all(slo["met"] for slo in self.figures["slos"]) else 1

    def to_csv(self) -> str:
        return to_csv(report_table(self.figures))


@dataclass(frozen=True, repr=False)
class History(Result):
    """The report of many runs."""

    figures: HistoryFigures

    @property
    def exit_status(self) -> int:
        """1 if any run missed an SLO, had no request succeed, or could not be read."""
        is_good = all(row["requests"]["ok"] and all(slo["met"] for slo in row["slos"]) for row in self.figures["runs"])
        return 0 if is_good and not self.figures["unread"] else 1

    def to_csv(self) -> str:
        return to_csv(history_table(self.figures))


ManyRuns = list[StrPath] | list[Path] | list[str] | tuple[StrPath, ...] | Iterator[StrPath]


@overload
def load_run(path: StrPath) -> LoadedRun: ...
@overload
def load_run(path: ManyRuns) -> LoadedRuns: ...
def load_run(path: StrPath | ManyRuns) -> LoadedRun | LoadedRuns:
    """Open a run for polars. Several, or a folder of them, give LoadedRuns. Nothing is read until it is collected."""
    if (folder := _one_run(path)) is not None:
        return LoadedRun(**vars(read_run(folder)))
    runs = [LoadedRun(**vars(read_run(folder))) for folder in _folders(path)]
    return LoadedRuns(sorted(runs, key=lambda run: run.info.start_unix_ns))


class _Options(TypedDict, total=False):
    slo: str | Iterable[str] | None
    by: str | None
    start: Time | None
    end: Time | None
    gpus: int | None
    gpu_cost: float | None
    intervals: bool
    html: StrPath | None
    with_text: bool
    force: bool


@overload
def report(run: StrPath | Run, **options: Unpack[_Options]) -> Report: ...
@overload
def report(run: ManyRuns, **options: Unpack[_Options]) -> History: ...
def report(
    run: StrPath | Run | ManyRuns,
    *,
    slo: str | Iterable[str] | None = (),
    by: str | None = None,
    start: Time | None = None,
    end: Time | None = None,
    gpus: int | None = None,
    gpu_cost: float | None = None,
    intervals: bool = False,
    html: StrPath | None = None,
    with_text: bool = False,
    force: bool = False,
) -> Report | History:
    """Analyse a run. Several, or a folder of them, give a History with a row for each.

    `start` and `end` are --from and --to: they keep the requests that were due between them.
    """
    slos = parse_slos(slo)
    hardware = Gpus(gpus, gpu_cost)
    time_slice = parse_slice(start, end)
    if with_text and html is None:
        raise InputError("--with-text puts replies into the page of --html. Add that, or leave both out.")
    if isinstance(run, Run):
        run = with_stream_columns(run)
    elif (folder := _one_run(run)) is not None:
        run = read_run(folder)
    else:
        if with_text or intervals:
            raise InputError(f"{'--with-text' if with_text else '--intervals'} is for one run. Name only that one.")
        folders = _folders(run)
        with claim_page(html, force=force, inputs=folders) as page:
            rows = read_history(
                folders, lambda one: narrowed(_requests_of(one), time_slice), slos, hardware, time_slice, by
            )
            history = History(rows, history_view(rows))
            if page:
                write_page(page, history.view, history_charts(history.figures), charts_first=True)
        return history
    check_grouping(by)
    with claim_page(html, force=force, inputs=[run.path]) as page, damage_named(run):
        requests = narrowed(_requests_of(run), time_slice)
        if by == "replica":
            requests = with_replicas(run, requests)
        gaps = chunk_sample_of(run.chunks, requests.filter("measured", metrics.is_ok()), metrics.itl_ms())
        figures = summarize(run, requests, gaps, slos=slos, by=by, gpus=gpus, gpu_cost=gpu_cost, time_slice=time_slice)
        if page:
            view = report_view(run.info, figures, quote_errors=with_text, intervals=intervals)
            write_report_page(page, run, requests, gaps, figures, view, with_text=with_text)
    return Report(figures, report_view(run.info, figures, intervals=intervals), run.path)


@contextmanager
def damage_named(run: Run) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"{run.path} has a part that is damaged or not tracekit's: {reason}") from error


def _requests_of(run: Run) -> pl.DataFrame:
    return run.requests.drop(_NOT_ANALYSED, strict=False).collect()


def _one_run(given: StrPath | ManyRuns) -> Path | None:
    if isinstance(given, str | os.PathLike) and find_runs(given) == [Path(given)]:
        return Path(given)
    return None


def _folders(given: StrPath | ManyRuns) -> list[Path]:
    """Each run once, however often it is named."""
    paths = [given] if isinstance(given, str | os.PathLike) else given
    folders = {os.path.realpath(folder): folder for path in paths for folder in find_runs(path)}
    if not folders:
        raise InputError("No run was given. Name a run, or a folder of runs.")
    return list(folders.values())


def parse_slice(start: Time | None, end: Time | None) -> TimeSlice | None:
    if start is None and end is None:
        return None
    return {
        "from_s": None if start is None else parse_time(start, "--from", zero_ok=True) / SECOND,
        "to_s": None if end is None else parse_time(end, "--to") / SECOND,
    }


def narrowed(requests: pl.DataFrame, time_slice: TimeSlice | None) -> pl.DataFrame:
    """Requests outside the slice stay, unmeasured, since the backlog that they left is real."""
    if time_slice is None:
        return requests
    inside = pl.col("measured")
    if time_slice["from_s"] is not None:
        inside &= metrics.at_ns() >= round(time_slice["from_s"] * SECOND)
    if time_slice["to_s"] is not None:
        inside &= metrics.at_ns() < round(time_slice["to_s"] * SECOND)
    sliced = requests.with_columns(measured=inside)
    if not sliced["measured"].any():
        last = format_time(requests.select(metrics.at_ns().max()).item() or 0)
        raise InputError(f"No measured request was due between --from and --to. The run's last was due at {last}.")
    return sliced
