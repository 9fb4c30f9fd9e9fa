"""What a reader must know before trusting a run's figures."""

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from tracekit.analysis.pace import KEPT_PACE
from tracekit.analysis.render.view import counted, number, percent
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
_MOST_DRIFT = 0.03
_SEVERAL_TOKENS = 1.25


def workload_fidelity(ok: pl.DataFrame) -> dict[str, Any]:
    """How far the work that the server did was the work that the trace asked for."""
    counted_by_server = pl.col("tokens_source") == "server"

    def ratio(seen: pl.Expr, asked: str) -> pl.Expr:
        both = counted_by_server & seen.is_not_null() & (pl.col(asked) > 0)
        return pl.when(both.any()).then(seen.filter(both).sum() / pl.col(asked).filter(both).sum())

    prompt, asked_prompt, reply = pl.col("input_tokens"), pl.col("asked_input_tokens"), pl.col("output_tokens")
    cut = counted_by_server & (prompt < 0.85 * asked_prompt) & (prompt < asked_prompt - 32)
    return ok.select(
        input_drift=ratio(prompt, "asked_input_tokens") - 1,
        output_drift=ratio(reply, "asked_output_tokens") - 1,
        cut_prompts=cut.sum(),
        # An estimate has to be far off before it shows a short reply.
        short_replies=(reply < pl.col("asked_output_tokens") * pl.when(counted_by_server).then(1).otherwise(0.5)).sum(),
        tokens_per_chunk=ratio(reply - pl.col("hidden_tokens").fill_null(0), "output_chunks"),
        estimated_requests=(~counted_by_server).sum(),
    ).row(0, named=True)


def notes_on(info: RunInfo, figures: ReportFigures) -> list[Note]:
    """Each has a `kind` for programs and a `text` for people."""
    notes = (*_about_the_run(info), *_about_the_work(info, figures["workload"]), *_about_the_load(info, figures))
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


def _about_the_work(info: RunInfo, work: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if work["estimated_requests"]:
        whose = counted(work["estimated_requests"], "request")
        yield "estimate", f"The server gave no usage for {whose}, so token counts, token rates and TPOT are estimates."
    if work["cut_prompts"]:
        whose = counted(work["cut_prompts"], "prompt")
        yield "cut_prompts", f"The server counted {whose} far shorter than sent, as if cut to fit its context."
    if abs(work["input_drift"] or 0) > _MOST_DRIFT:
        cause = "Those may be estimates, or counted with another tokenizer or template."
        drift = f"By the server's count, prompts drift {work['input_drift']:+.1%} from the trace's lengths."
        yield "drift", f"{drift} {cause}"
    if work["short_replies"]:
        total = f" ({work['output_drift']:+.1%} output tokens in all)" if work["output_drift"] else ""
        whose = counted(work["short_replies"], "request")
        yield "short_replies", f"The reply to {whose} was shorter than asked{total}, so the server did less work."
    random_words = info.trace.generated_prompts and not info.options.get("corpus")
    if random_words and (work["tokens_per_chunk"] or 0) > _SEVERAL_TOKENS:
        yield (
            "decode",
            f"The server sent {number(work['tokens_per_chunk'])} tokens a chunk, as speculative decoding does, and "
            "the prompts were random words: the decode figures are not representative. Give real text with --corpus.",
        )


def _about_the_load(info: RunInfo, figures: ReportFigures) -> Iterator[tuple[str, str]]:
    if figures["requests"]["ok"] and figures["cache_hit_ratio"] is None and info.target.cached_tokens_flag:
        yield "cache", f"The server gave no cached-token counts. Start it with {info.target.cached_tokens_flag}."
    if figures["cache_warm_at_start"]:
        mend = "" if info.salt else " --salt auto keeps runs apart."
        yield "cache", f"The cache was already warm at the start: it held prompts that this run had not yet sent.{mend}"
    asked, achieved = figures["speedup"]["asked"], figures["speedup"]["achieved"]
    if isinstance(asked, int | float) and achieved and achieved < KEPT_PACE * asked:
        yield (
            "slip",
            f"Turns wait for replies, so the server got only {percent(achieved / asked)} of the pace asked for. "
            "--mode open holds the schedule, and --scale adds users.",
        )
