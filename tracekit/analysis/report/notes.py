"""What a reader must know before trusting a run's figures."""

from collections.abc import Iterator

from tracekit.analysis.pace import KEPT_PACE
from tracekit.analysis.render.view import counted, percent
from tracekit.analysis.report.figures import Note, ReportFigures
from tracekit.common.units import MS, format_time
from tracekit.run.schema import RunInfo

_ENDINGS = {
    "interrupted": "The run was interrupted, so these are the figures of a part.",
    "stopped": "The run was stopped early, so these are the figures of a part.",
    "error_rate": "The run was stopped by --max-error-rate.",
    "disk_full": "The run was cut short by a full disk.",
    "worker_died": "The run lost a worker, so the server got less load than was asked.",
    "cut_short": "The run was cut short: it was killed, or is still going. Requests that were in flight are not in "
    "the log, and those are often the slowest.",
}


def notes_on(info: RunInfo, figures: ReportFigures, about_the_work: list[tuple[str, str]]) -> list[Note]:
    """Each has a `kind` for programs and a `text` for people."""
    notes = (*_about_the_run(info), *about_the_work, *_about_the_load(info, figures))
    return [{"kind": kind, "text": text} for kind, text in notes]


def _about_the_run(info: RunInfo) -> Iterator[tuple[str, str]]:
    if info.ended in _ENDINGS:
        yield "incomplete", f"{_ENDINGS[info.ended]} {info.error or ''}".strip()
    for index, worker in enumerate(info.workers):
        if worker.died:
            lost = counted(len(worker.lost_requests), "request")
            yield "incomplete", f"Worker {index} on {worker.node} died and took {lost} with it; run.json lists them."
    if info.target.simulated:
        yield "simulated", "The server was simulated, so these figures say nothing of a real one. Name one with --url."
    if not info.kernel_stamps:
        yield "stamps", "Some chunk times are not from the kernel, so they include tracekit's delay in reading them."
    if (error_ns := max((worker.clock_error_ns for worker in info.workers), default=0)) > MS:
        yield "clocks", f"The workers' clocks agree only to {format_time(error_ns)}. Latencies are not affected."


def _about_the_load(info: RunInfo, figures: ReportFigures) -> Iterator[tuple[str, str]]:
    if figures["requests"]["ok"] and figures["cache_hit_ratio"] is None and info.target.cached_tokens_flag:
        yield "cache", f"The server gave no cached-token counts. Start it with {info.target.cached_tokens_flag}."
    asked, achieved = figures["speedup"]["asked"], figures["speedup"]["achieved"]
    if isinstance(asked, int | float) and achieved and achieved < KEPT_PACE * asked:
        yield (
            "slip",
            f"Turns wait for replies, so the server got only {percent(achieved / asked)} of the pace asked for. "
            "--mode open holds the schedule, and --scale adds users.",
        )
