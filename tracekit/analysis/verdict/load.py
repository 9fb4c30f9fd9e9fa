"""The load verdict: did the server keep up with what it was offered?

A run is `failing` if over 1% of its requests failed, unless the server was shedding load, which is `overloaded`. It is
also `overloaded` if its backlog was still climbing when the load ended, or held up most requests. It is `steady` only
if neither could be so even were the requests that nobody timed as slow as the worst around or before them.
"""

import math
from dataclasses import dataclass, field, replace

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.phases import Full, Span, full_period, steady_span
from tracekit.analysis.render.view import counted, percent
from tracekit.analysis.verdict import words
from tracekit.analysis.verdict.backlog import LEAST_BACKLOG, Arrivals, final_delay
from tracekit.analysis.verdict.episodes import Episode, find_episodes, may_hide_overload, rates_between, share_held
from tracekit.analysis.verdict.failures import Failures, find_failures
from tracekit.analysis.verdict.figures import LoadWord, Trend
from tracekit.analysis.verdict.overdue import timeline
from tracekit.analysis.verdict.parts import Place, owns_a_queue, suspects

# A load 20% over capacity needs this many requests to build the least backlog that counts.
LEAST_REQUESTS = 50
# A run must last this many typical requests, or it ends before the server is full.
_LEAST_LATENCIES = 5
# Requests that all came within this share of a typical one came at once.
_AT_ONCE = 0.1
# Past this share, the requests that were not timed could be most of those that one slow replica got.
_MOST_UNTIMED = 0.03
# A backlog is judged by its few oldest requests. So where there was a long one, this share can hide what became of it.
_MOST_UNTIMED_IN_A_BACKLOG = 0.01
# A final delay of this share of the run is what a load 10% over capacity leaves, so it is never steady.
_DOUBTFUL_SHARE_OF_RUN = 0.1
# Chance grows with the root of a run's length and a real backlog with the length, so this doubles their ratio.
_LONGER = 4
# Requests take longer once the server is full, so a run that only just misses its length needs more than the rest.
_TWICE = 2


@dataclass(frozen=True)
class LoadVerdict:
    verdict: LoadWord
    words: str
    backlog: Trend = "bounded"  # what the backlog did, whatever failed
    where: str | None = None  # overloaded, failing: the replica, server, model or group, if it was not all of them
    began_s: float | None = None  # overloaded, failing: when
    until_s: float | None = None
    offered_per_s: float | None = None  # overloaded: the requests that came due between those times
    sustained_per_s: float | None = None  # overloaded: those that the server finished between them
    more_requests: int | None = None  # too_short: how many more would do
    more_s: float | None = None
    steady: Span | None = None  # steady with stationary arrivals: the run without its warm-up and drain
    full: Full | None = None  # saturated
    episodes: list[Episode] = field(default_factory=list)


def judge_load(requests: pl.DataFrame, *, scheduled: bool = True) -> LoadVerdict:
    """Judge the measured rows of a run's requests. Backlogs are found in all rows, so a slice agrees with the whole.

    `scheduled` is false under --concurrency and --speed max.
    """
    measured, rows = requests.filter("measured"), timeline(requests)
    failures = find_failures(measured, rows)
    planned = requests["planned_ns"].drop_nulls()
    has_one_arrival_time = len(planned) >= LEAST_REQUESTS and planned.n_unique() == 1
    if not rows.select((metrics.is_ok() & pl.col("measured") & ~pl.col("unknown")).any()).item():
        what = "no request got a whole reply" if measured.height else "no request was measured"
        load = LoadVerdict("too_short", f"Nothing to judge: {what}.", "unknown")
    elif not scheduled or has_one_arrival_time:
        load = _saturated(measured, rows)
    elif _came_at_once(rows):
        load = replace(_saturated(measured, rows), backlog=_by_backlog(measured, rows, failures).backlog)
    else:
        load = _by_backlog(measured, rows, failures)
    if failures and failures.too_many:
        return _by_failures(load, failures, rows)
    if failures and load.verdict != "steady":
        return replace(load, words=f"{load.words} {words.on_failures(failures)}")
    return load


def _came_at_once(rows: pl.DataFrame) -> bool:
    """The last request came before any reply, and within an instant as requests go."""
    first, last = rows["start"][0], rows["start"][-1]
    first_reply: float = rows.select(pl.col("end").filter(metrics.is_ok()).min()).item()
    return rows.height >= LEAST_REQUESTS and last < first_reply and last - first < _AT_ONCE * _typical_s(rows)


def _saturated(measured: pl.DataFrame, rows: pl.DataFrame) -> LoadVerdict:
    full = full_period(_offered(measured, rows))
    return LoadVerdict("saturated", words.on_saturation(full), full=full)


def _offered(measured: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    return measured.filter(pl.col("id").is_in(rows["id"].implode()), pl.col("end_ns").is_not_null())


def _by_failures(load: LoadVerdict, failures: Failures, rows: pl.DataFrame) -> LoadVerdict:
    said, place = words.on_failures(failures), failures.place
    offered = sustained = None
    if failures.shed:
        offered, sustained = rates_between(rows.filter(place.holds) if place else rows, failures.from_s, failures.to_s)
        said = f"The server shed load: {said} {words.on_rates(failures.from_s, failures.to_s, offered, sustained)}"
    elif load.verdict == "overloaded":
        said += f" {load.words}"
    return LoadVerdict(
        "overloaded" if failures.shed else "failing",
        said,
        load.backlog,
        where=str(place) if place else None,
        began_s=failures.from_s,
        until_s=failures.to_s,
        offered_per_s=offered,
        sustained_per_s=sustained,
        full=load.full,
        episodes=load.episodes,
    )


def _by_backlog(measured: pl.DataFrame, rows: pl.DataFrame, failures: Failures | None) -> LoadVerdict:
    arrivals, in_view = Arrivals.of(rows), rows.filter("measured")
    from_s, to_s = in_view["start"][0], in_view["start"][-1]
    all_episodes = find_episodes(rows, arrivals)
    episodes = [one for one in all_episodes if one.from_s <= to_s and from_s <= one.to_s]
    if any(one.overloaded for one in all_episodes):
        load = _overloaded(rows, episodes)  # None for a slice that lies before or after the overload
    else:
        load = _in_doubt(rows, arrivals, all_episodes) or _too_short(rows, arrivals)
    if load is None:
        span = steady_span(_offered(measured, rows))
        keeps_peaks = span and all(span.from_s <= one.peak_s <= span.to_s for one in episodes)
        load = LoadVerdict("steady", words.on_steady(in_view, episodes, failures), steady=span if keeps_peaks else None)
    return replace(load, episodes=episodes)


def _overloaded(rows: pl.DataFrame, episodes: list[Episode]) -> LoadVerdict | None:
    overloaded = [one for one in episodes if one.overloaded]
    if not overloaded:
        return None
    worst = max(overloaded, key=lambda one: (not one.drained, one.longest_delay_s))
    return LoadVerdict(
        "overloaded",
        words.on_overload(worst, overloaded, share_held(rows, worst)),
        "growing",
        where=worst.where,
        began_s=worst.from_s,
        until_s=worst.peak_s,
        offered_per_s=worst.offered_per_s,
        sustained_per_s=worst.sustained_per_s,
    )


def _in_doubt(rows: pl.DataFrame, arrivals: Arrivals, episodes: list[Episode]) -> LoadVerdict | None:
    """The run may be overloaded, for all that the log shows."""
    had_long_backlog = any(one.longest_delay_s > arrivals.long_delay_s for one in episodes)
    if untimed := _too_many_untimed(rows, _MOST_UNTIMED_IN_A_BACKLOG if had_long_backlog else _MOST_UNTIMED):
        return LoadVerdict("too_short", f"Too little to judge: {untimed} were not sent, or not timed.", "unknown")
    if may_hide_overload(rows, arrivals):
        said = "Too little to judge: a growing backlog may hide in the requests that failed or were not timed."
        return LoadVerdict("too_short", f"{said} Replay the trace again.", "unknown")
    delay = final_delay(rows, arrivals.ends[0], "at_worst")
    if delay > _DOUBTFUL_SHARE_OF_RUN * arrivals.length_s:
        why = (
            f"requests were {words.duration(delay)} late when a load of only {words.duration(arrivals.length_s)} ended"
        )
        return replace(_needs_more(rows, arrivals, why, _LONGER), backlog="unknown")
    return None


def _too_many_untimed(rows: pl.DataFrame, most: float) -> str | None:
    """Names the requests that were not timed, if the run or one of its queues has too many."""
    untimed = pl.col("unknown") & ~metrics.is_lost()
    if (share := rows.select(untimed.mean()).item()) > most:
        return f"{percent(share)} of the requests"
    for column, parts in suspects(rows, untimed.sum() * (untimed.sum() >= LEAST_BACKLOG)):
        for name, part in parts.items():
            if owns_a_queue(column) and (share := part.select(untimed.mean()).item()) > most:
                return f"{percent(share)} of the requests to {Place(column, (name,))}"
    return None


def _too_short(rows: pl.DataFrame, arrivals: Arrivals) -> LoadVerdict | None:
    if rows.height < LEAST_REQUESTS:
        return _needs_more(rows, arrivals, counted(rows.height, "request"), LEAST_REQUESTS / rows.height)
    if arrivals.ends[-1] - arrivals.first < _LEAST_LATENCIES * _typical_s(rows):
        took, came = words.duration(_typical_s(rows)), words.duration(arrivals.ends[-1] - arrivals.first)
        return _needs_more(rows, arrivals, f"a request takes {took}, and they all came within {came}", _TWICE)
    return None


def _typical_s(rows: pl.DataFrame) -> float:
    """The mean E2E. A request that was not timed counts as the longest, so that losing one shortens nothing."""
    took = pl.when(~pl.col("unknown")).then(pl.col("end") - pl.col("start"))
    return float(rows.select(took.fill_null(took.max()).mean()).item())


def _needs_more(rows: pl.DataFrame, arrivals: Arrivals, why: str, factor: float) -> LoadVerdict:
    length_s = arrivals.ends[-1] - arrivals.first
    needed_s = max(length_s * factor, _LEAST_LATENCIES * _typical_s(rows))
    # Requests that all came within one reply have no rate to carry on at.
    has_rate = length_s >= _typical_s(rows)
    needed = math.ceil(round(rows.height * (needed_s / length_s if has_rate and length_s else factor), 6))
    enough = f"{needed:,} requests, over " if needed > rows.height else ""
    said = f"Too short to judge: {why}. Replay at least {enough}{words.duration(needed_s)}, with --loop if need be."
    return LoadVerdict("too_short", said, more_requests=needed - rows.height, more_s=needed_s - length_s)
