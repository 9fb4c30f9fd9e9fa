"""What a reader must know before trusting a run's figures."""

from collections.abc import Iterator

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.pace import KEPT_PACE
from tracekit.analysis.render.view import counted, percent
from tracekit.analysis.report.figures import Note, ReportFigures
from tracekit.analysis.tpot import has_later_tokens, is_buffered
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
_FEW_UNKNOWN = 0.01  # of the requests: too few to move any figure but p99


def notes_on(
    info: RunInfo, figures: ReportFigures, ok: pl.DataFrame, about_the_work: list[tuple[str, str]]
) -> list[Note]:
    """Each has a `kind` for programs and a `text` for people."""
    notes = (*_about_the_run(info), *about_the_work, *_about_the_streams(ok, figures), *_about_the_load(info, figures))
    return [{"kind": kind, "text": text} for kind, text in notes]


def _about_the_run(info: RunInfo) -> Iterator[tuple[str, str]]:
    if info.ended in _ENDINGS:
        yield "incomplete", f"{_ENDINGS[info.ended]} {info.error or ''}".strip()
    for index, worker in enumerate(info.workers):
        if worker.died:
            lost = counted(len(worker.lost_requests), "request")
            yield "incomplete", f"Worker {index} on {worker.node} died and took {lost} with it; run.json lists them."
    if info.target.simulated and not info.prediction:
        yield "simulated", "The server was simulated, so these figures say nothing of a real one. Name one with --url."
    if not info.kernel_stamps:
        yield "stamps", "Some chunk times are not from the kernel, so they include tracekit's delay in reading them."
    if (error_ns := max((worker.clock_error_ns for worker in info.workers), default=0)) > MS:
        yield "clocks", f"The workers' clocks agree only to {format_time(error_ns)}. Latencies are not affected."


def _about_the_streams(ok: pl.DataFrame, figures: ReportFigures) -> Iterator[tuple[str, str]]:
    lacks_tpot = pl.col("first_token_ns").is_not_null() & has_later_tokens() & metrics.tpot_ms().is_null()
    buffered, others = ok.select(is_buffered().sum(), others=(lacks_tpot & ~is_buffered()).sum()).row(0)
    if buffered:
        cause = "A proxy or gateway probably holds them back: turn its buffering off, or test the server directly."
        if figures["verdict"]["client"] == "behind":
            cause = "Either tracekit read them late, or a proxy or gateway holds them back."
        yield (
            "buffered",
            f"The stream was buffered in {buffered:,} of {counted(ok.height, 'request')}: chunks came in bunches. "
            f"So their TPOT is unknown, and their TTFT and ITL are not the server's own. {cause}",
        )
    if others > _FEW_UNKNOWN * ok.height:
        yield (
            "tpot_unknown",
            f"TPOT is unknown for {others:,} of {counted(ok.height, 'request')}. Their output came in one piece, or "
            "the server counted many tokens that it never streamed, such as hidden reasoning.",
        )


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
