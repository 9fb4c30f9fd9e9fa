"""Which requests were overdue, when, and by how much.

More requests in flight is no backlog when more are offered, or longer ones. So each request is held against what one of
its size and model took while the server was calm.
"""

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.verdict.backlog import Backlog
from tracekit.common.units import SECOND

# A full batch makes a healthy engine up to twice as slow as a calm one.
TOLERANCE = 2
# Below this, a delay is the network's or the operating system's.
_JITTER_S = 0.005
# The quickest requests show what a token costs. A quantile, since one freak reply must not set the bar.
_QUICKEST = 0.05
# The calmest stretch is a hundredth of the run, but at least enough requests for a quartile.
_CALM_SHARE, _LEAST_CALM, _MOST_CALM = 0.01, 9, 201
# However heavy the load, this many requests found the server empty.
_FIRST_FEW = 4
# A request's neighbours are ten on either side of it.
_NEIGHBOURHOOD = 21
# The bar comes from the requests that were timed, so losing some may have raised it by this share.
_LEEWAY = 0.25


def timeline(requests: pl.DataFrame) -> pl.DataFrame:
    """The requests that came due, in that order, with these columns added. Times are in seconds.

    start, end   when it was handed to the server, and ended
    wanted       `start`, less the delay that its session carried
    allowed      how long it could take without being overdue
    overdue      by how much it took longer, with the earlier turns of its session if those were overdue too
    until        when it stopped being overdue: at its first token if only that was late, else at its end
    unknown      the log does not show how long the server would have taken
    at_worst     `overdue`, or for a request that was not timed in full, the most that it may have been
    queued       by how much its first token was overdue, or null if the log does not show
    """
    rows = _phases(requests)
    rows = pl.concat(map(_with_allowances, rows.partition_by("model") or [rows])).sort("start", "id")
    took = pl.col("end") - pl.col("start")
    late_start, late_rest, late_whole = (
        (phase - pl.col(allowed)).clip(0).fill_null(0)
        for phase, allowed in (
            (pl.col("wait"), "allowed_wait"),
            (took - pl.col("wait"), "allowed_rest"),
            (took, "allowed"),
        )
    )
    # The whole is held to its own bar too, which stands whatever token times were lost.
    only_started_late = (late_rest == 0) & (late_start >= late_whole)
    rows = rows.with_columns(
        overdue=pl.max_horizontal(late_start + late_rest, late_whole),
        wanted="start",
        queued=pl.when(pl.col("wait").is_not_null(), ~pl.col("unknown")).then(late_start),
        until=pl.when(only_started_late).then(pl.col("start") + pl.col("wait").fill_null(0)).otherwise("end"),
    )
    # With no first token to go by, all that a request took beyond a calm one may have been a wait.
    unseen_wait = pl.when(pl.col("wait").is_null()).then(took - pl.col("allowed") / TOLERANCE)
    leeway = _LEEWAY * pl.col("allowed") * (pl.col("overdue") > 0) * pl.col("unknown").any()
    rows = rows.with_columns(
        at_worst=pl.max_horizontal(pl.col("overdue") + leeway, unseen_wait, _worst_of_unknown(rows))
    )
    if not (rows["slip"] > 0).any():
        return rows
    carried, carried_at_worst = _carried(rows, pl.col("overdue")), _carried(rows, pl.col("at_worst"))
    return rows.with_columns(
        overdue=pl.col("overdue") + carried,
        at_worst=pl.col("at_worst") + carried_at_worst,
        wanted=pl.col("start") - carried_at_worst,
    )


def _phases(requests: pl.DataFrame) -> pl.DataFrame:
    """`wait` lasts until the first token. It is null for a reply that was not streamed."""
    # The client's lateness is no backlog of the server's, but time at a gate is.
    start = pl.col("due_ns") + (pl.col("sent_ns") - pl.col("released_ns")).fill_null(0)
    end = pl.max_horizontal("end_ns", start)
    has_output = pl.col("first_token_ns").is_not_null()
    is_streamed = has_output | (~metrics.is_ok() & (has_output.filter(metrics.is_ok()).mean().fill_null(1) > 0.5))
    wait = pl.when(is_streamed).then(pl.coalesce("first_token_ns", end) - start)
    was_in_flight_at_the_end = pl.col("error_kind").is_in(["interrupted", "run_ended"]).fill_null(False)
    lost_its_times = ~has_output & has_output.any() & (pl.col("output_chunks") > 0).fill_null(False)
    is_seen = (metrics.is_ok() & ~lost_its_times) | (metrics.is_cut_off() & has_output) | was_in_flight_at_the_end
    return requests.filter(
        pl.col("due_ns").is_not_null(), (pl.col("status") != "skipped") | metrics.is_cut_off()
    ).select(
        *("id", "session", "model", "group", "url", "replica", "measured", "status", "error_kind", "http_status"),
        start=start / SECOND,
        end=end / SECOND,
        wait=wait / SECOND,
        stall=pl.col("longest_stall_ns") / SECOND,
        slip=(pl.col("due_ns") - pl.col("planned_ns")).fill_null(0).clip(0) / SECOND,
        prompt=pl.coalesce(metrics.uncached_tokens(), "input_tokens", "asked_input_tokens", 1).clip(1),
        reply=pl.coalesce("output_tokens", "asked_output_tokens", 1).clip(1),
        opens_session=pl.col("turn").fill_null(1) == 1,
        unknown=~is_seen | pl.col("end_ns").is_null(),
    )


def _with_allowances(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.sort("start", "id").with_columns(later_tokens=pl.col("reply") - 1)
    took = pl.col("end") - pl.col("start")
    # A reply of one token, such as a health check's, ends at once and says nothing of the time for a token.
    decoding = pl.when(pl.col("later_tokens") > 0).then(took - pl.col("wait"))
    return rows.with_columns(
        allowed_wait=_allowance(rows, pl.col("wait"), "prompt"),
        allowed_rest=_allowance(rows, decoding, "later_tokens"),
        allowed=_allowance(rows, took, "prompt", "reply"),
    )


def _allowance(rows: pl.DataFrame, took: pl.Expr, *lengths: str) -> pl.Expr:
    """How long one phase of a request may take. It has a fixed time, or one that grows with one of its lengths."""
    served = rows.select(*lengths, took=took, ok=metrics.is_ok() & ~pl.col("unknown")).filter("ok", pl.col("took") > 0)
    if served.is_empty():
        return pl.lit(None, pl.Float64)
    by_length = (pl.col(length) * _quickest(served["took"] / served[length]) for length in lengths)
    quickest = pl.max_horizontal(_quickest(served["took"]), *by_length)
    slowdown = served.select(pl.col("took") / quickest).to_series()
    window = int(np.clip(served.height * _CALM_SHARE, _LEAST_CALM, _MOST_CALM))
    # Requests of one size differ even on a calm server, so the bar is what most of them met in its calmest stretch.
    stretches = slowdown.rolling_quantile(0.75, window_size=window).append(slowdown.head(_FIRST_FEW).top_k(1))
    return quickest * pl.lit(stretches.clip(1).min()) * TOLERANCE + _JITTER_S


def _quickest(times: pl.Series) -> float:
    in_order = times.to_numpy()
    return float(min(np.quantile(in_order, _QUICKEST), in_order[:_FIRST_FEW].max()))


def _carried(rows: pl.DataFrame, overdue: pl.Expr) -> pl.Series:
    """A closed loop hides its backlog in turns that are not yet due, so a session carries its delay along.

    A turn that is on time clears it, or sessions that once met a pause would be behind for good.
    """
    is_overdue = overdue > 0
    streaks = rows.with_columns(streak=(~is_overdue).cum_sum().over("session"))
    earlier = overdue.cum_sum().over("session", "streak") - overdue
    return streaks.select(pl.min_horizontal("slip", earlier) * is_overdue).to_series()


def _worst_of_unknown(rows: pl.DataFrame) -> pl.Series:
    """A request with no outcome is as late as its worst neighbour, and later still by the time since the last one.

    Its neighbours may have gone to healthier replicas, so the worst backlog so far counts as one. Where most of them
    were overdue, it takes at least as many times its allowance as they did, which is longer for a long request.
    """
    is_known, starts = ~rows["unknown"].to_numpy(), rows["start"].to_numpy()
    if is_known.all() or not is_known.any():
        return pl.Series(np.zeros(rows.height))
    known, previous = rows.filter(is_known), np.maximum(is_known.cumsum() - 1, 0)
    worst = known["overdue"].rolling_max(_NEIGHBOURHOOD, center=True, min_samples=1).to_numpy()
    backlog_delays = Backlog.of(known).delay_at(np.sort(known["until"].to_numpy()))
    worst = np.maximum(worst, np.maximum.accumulate(backlog_delays))
    excess = (known["overdue"] / known["allowed"]).rolling_median(_NEIGHBOURHOOD, center=True, min_samples=1)[previous]
    in_proportion = (rows["allowed"] * (1 + excess) * (excess > 0)).fill_null(0).to_numpy()
    late = np.maximum(worst[previous] + starts - starts[is_known][previous], in_proportion)
    return pl.Series(np.where(is_known, 0, late))
