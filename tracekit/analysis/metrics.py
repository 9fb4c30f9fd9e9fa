"""Polars expressions over a run's `requests`, which `load_run` hands out. metric_table.py makes metrics of them."""

import math

import polars as pl

from tracekit.analysis.tpot import tpot_ns
from tracekit.common.units import MS
from tracekit.content.hits import IS_BATCH, ideal_hits, ratio, seen_hits

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def between_ms(start: str, end: str) -> pl.Expr:
    return (pl.col(end) - pl.col(start)) / MS


def ttft_ms() -> pl.Expr:
    """Time to the first text, reasoning, refusal or tool call. Null for a reply that was not streamed."""
    return between_ms("sent_ns", "first_token_ns").alias("ttft_ms")


def ttft_from_due_ms() -> pl.Expr:
    """TTFT as a waiting user would count it, with gate wait and lateness."""
    return between_ms("due_ns", "first_token_ns").alias("ttft_from_due_ms")


def answer_ms() -> pl.Expr:
    """Time to the first token that is not reasoning."""
    return between_ms("sent_ns", "first_answer_ns").alias("answer_ms")


def tpot_ms() -> pl.Expr:
    """Time per output token of one choice, after the first. Null where the stream does not show it."""
    return (tpot_ns() / MS).alias("tpot_ms")


def itl_ms() -> pl.Expr:
    """The gap before an output chunk. This one is over `chunks`."""
    return (pl.col("gap_ns") / MS).alias("itl_ms")


def read_delay_ms() -> pl.Expr:
    """How long a chunk lay in the kernel before it was read. Also over `chunks`."""
    return between_ms("at_ns", "read_ns").alias("read_delay_ms")


def stall_ms() -> pl.Expr:
    """A request's longest gap between output chunks."""
    return (pl.col("longest_stall_ns") / MS).alias("stall_ms")


def e2e_ms() -> pl.Expr:
    return between_ms("sent_ns", "end_ns").alias("e2e_ms")


def gate_wait_ms() -> pl.Expr:
    """Time held back by --prefill-concurrency."""
    return between_ms("due_ns", "released_ns").alias("gate_wait_ms")


def lateness_ms() -> pl.Expr:
    """The client's own delay in sending, connecting included."""
    return between_ms("released_ns", "sent_ns").alias("lateness_ms")


def slip_ms() -> pl.Expr:
    """How far a closed loop was pushed back from the trace's schedule."""
    return between_ms("planned_ns", "due_ns").alias("slip_ms")


def session_ms() -> pl.Expr:
    """From a session's first request being due to its last end, think time included. Aggregate it by session."""
    return ((pl.col("end_ns").max() - pl.col("due_ns").min()) / MS).alias("session_ms")


def uncached_tokens() -> pl.Expr:
    """The prompt tokens that had to be computed. Null where the server gives no cached count."""
    return (pl.col("input_tokens") - pl.col("cached_tokens")).alias("uncached_tokens")


def hit_ratio(cached: str = "cached_tokens", prompt: str = "input_tokens") -> pl.Expr:
    """Cached over prompt tokens. Null if no request has a cached count."""
    return ratio(*seen_hits(cached, prompt)).alias("cache_hit_ratio")


def ideal_hit_ratio() -> pl.Expr:
    """The hit ratio of a cache that never evicts."""
    return ratio(*ideal_hits("ideal_cached_tokens", "asked_input_tokens")).alias("ideal_hit_ratio")


def at_ns() -> pl.Expr:
    """A request's place in the run: when it was due. A skipped one may never have been."""
    return pl.coalesce("due_ns", "planned_ns", "end_ns", 0).alias("at_ns")


def is_batch() -> pl.Expr:
    """An embeddings or rerank request. It generates nothing, so it has no TTFT, and its E2E is of another order."""
    return IS_BATCH


def without_batches(requests: pl.DataFrame) -> pl.DataFrame:
    """The requests that latencies, rates and SLOs are about: those that generate text, or all if none does."""
    is_apart = requests.select(is_batch()).to_series()
    return requests.filter(~is_apart) if is_apart.any() and not is_apart.all() else requests


def is_ok() -> pl.Expr:
    return pl.col("status") == "ok"


def is_client_fault() -> pl.Expr:
    """It failed on this side, such as for want of files or ports."""
    return pl.col("error_kind").str.starts_with("client_").fill_null(False)


def is_cut_off() -> pl.Expr:
    """The caller hung up, or the run ended while it was in flight or at a gate. Its wait so far was real."""
    return (pl.col("status") == "cancelled") | pl.col("error_kind").eq_missing("run_ended")


def is_lost() -> pl.Expr:
    """The server's doing left the user without a reply: it failed, or was skipped after a failure."""
    return ~(is_ok() | is_cut_off() | is_client_fault())


def percentile(values: pl.Expr, share: float) -> pl.Expr:
    """Interpolated linearly, as numpy does. Infinite values are allowed."""
    return values.quantile(share, "linear").fill_nan(math.inf)
