"""`report`: what a run's numbers mean. `load_run`: the same run, for questions of your own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.groups import check_grouping
from tracekit.analysis.intervals import chunk_sample_of
from tracekit.analysis.metric_table import Hardware
from tracekit.analysis.render.page import claim_page
from tracekit.analysis.render.result import Result
from tracekit.analysis.render.view import to_csv
from tracekit.analysis.report.figures import TimeSlice
from tracekit.analysis.report.page import write_report_page
from tracekit.analysis.report.rows import report_table
from tracekit.analysis.report.summary import summarize
from tracekit.analysis.report.view import report_view
from tracekit.analysis.runs import read_run, with_stream_columns
from tracekit.analysis.slo import parse_slos
from tracekit.analysis.steps.find import steps_frame, with_replicas
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.common.units import SECOND, Time, format_time, parse_time
from tracekit.run.read import Run

_NOT_ANALYSED = ("api", "worker", "response_id", "finish_reason", "upload_end_ns")


class LoadedRun(Run):
    """`requests`, `chunks` and `server` are lazy frames, and `metrics` has the expressions that reports use."""

    metrics: ClassVar = metrics

    @cached_property
    def steps(self) -> pl.LazyFrame:
        """The engine's steps, which are worked out from the chunks at first use."""
        return steps_frame(self)


@dataclass(frozen=True, repr=False)
class Report(Result):
    """It stands for its run's folder wherever a path is taken, as in `compare(before, after)`."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def exit_status(self) -> int:
        """1 if an SLO was missed or no request succeeded."""
        return 0 if self.figures["requests"]["ok"] and all(slo["met"] for slo in self.figures["slos"]) else 1

    def to_csv(self) -> str:
        return to_csv(report_table(self.figures))


def load_run(path: StrPath) -> LoadedRun:
    """Open a run folder for polars. Nothing is read until a frame is collected."""
    return LoadedRun(**vars(_open(path)))


def report(
    run: StrPath | Run,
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
) -> Report:
    """Analyse a run. `start` and `end` are --from and --to: they keep the requests that were due between them."""
    slos = parse_slos(slo)
    check_grouping(by)
    Hardware(gpus, gpu_cost)
    time_slice = parse_slice(start, end)
    if with_text and html is None:
        raise InputError("--with-text puts replies into the page of --html. Add that, or leave both out.")
    run = with_stream_columns(run) if isinstance(run, Run) else _open(run)
    with claim_page(html, force=force, inputs=[run.path]) as page, damage_named(run):
        requests = narrowed(run.requests.drop(_NOT_ANALYSED, strict=False).collect(), time_slice)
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


def _open(path: StrPath) -> Run:
    folder = Path(path)
    if folder.is_file():
        raise InputError(f'{folder} is a file, not a run folder. "tracekit inspect" describes a trace.')
    if not (folder / "run.json").exists() and (inside := min(folder.glob("*/run.json"), default=None)):
        raise InputError(f"{folder} is not a run, but a folder of runs. Name one, such as {inside.parent}.")
    return read_run(folder)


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
