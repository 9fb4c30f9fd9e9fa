"""The load verdict in words. Each sentence says what happened, where and when."""

from collections.abc import Iterator, Sequence

import polars as pl

from tracekit.analysis.phases import Full
from tracekit.analysis.render.view import counted, moment, number, percent
from tracekit.analysis.verdict.episodes import NOTICED_S, Episode
from tracekit.analysis.verdict.failures import Failures
from tracekit.common.units import SECOND, format_time

# With fewer than this share held up, the others had another queue.
_ONLY_SOME = 0.6
# A gap in a reply is a stall if it is this many times the reply's usual gap.
_STALL_GAPS = 10


def duration(seconds: float) -> str:
    return format_time(seconds * SECOND)


def between(from_s: float, to_s: float) -> str:
    start, end = moment(from_s), moment(to_s)
    return f"at {start}" if start == end else f"from {start} to {end}"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def on_rates(from_s: float, to_s: float, offered: float | None, sustained: float | None) -> str:
    if offered is None:
        return f"They came all at once, at {moment(from_s)}."
    return _sentence(
        f"{between(from_s, to_s)} it was offered {number(offered)} requests/s and sustained {number(sustained)}"
    )


def on_overload(worst: Episode, overloaded: Sequence[Episode], share_held: float | None) -> str:
    if worst.drained:
        fate = f"It drained at {moment(worst.to_s)}, but by then most requests had waited in a backlog."
    else:
        fate = "It had not drained when the load ended, so a longer run would show longer waits."
    sentences = [
        f"Requests came faster than {worst.where or 'the server'} finished them.",
        on_rates(worst.from_s, worst.peak_s, worst.offered_per_s, worst.sustained_per_s),
        f"The backlog reached {worst.peak_backlog:,} requests, up to {duration(worst.longest_delay_s)} late.",
        fate,
    ]
    if others := sorted({str(one.where) for one in overloaded if one.where != worst.where}):
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        sentences.append(f"Also overloaded: {others[0]}{more}.")
    if worst.where is None and share_held and share_held < _ONLY_SOME:
        sentences.append(f"Only {share_held:.0%} of the requests were held up, so look for a slow replica.")
    return " ".join(sentences)


def on_failures(failures: Failures) -> str:
    whose = f" to {failures.place}" if failures.place else ""
    share = percent(failures.count / failures.among)
    what = "were turned away or timed out" if failures.shed and failures.too_many else "failed"
    kind = f"{'most often ' if failures.count > 1 else ''}with {failures.usual_kind}"
    words = f"{failures.count:,} of {counted(failures.among, 'request')}{whose} ({share}) {what}"
    words += f" {between(failures.from_s, failures.to_s)}, {kind}."
    if failures.outage == (failures.from_s, failures.to_s):
        return f"{words} Not one succeeded in that time."
    return f"{words} Not one succeeded {between(*failures.outage)}." if failures.outage else words


def on_steady(measured: pl.DataFrame, episodes: Sequence[Episode], failures: Failures | None) -> str:
    """Only a run in which nothing went wrong is said to have kept up."""
    troubles = [*_on_backlogs(measured, episodes), *_on_stalls(measured)]
    if failures:
        troubles.append(on_failures(failures))
    return " ".join(["No lasting backlog built up.", *troubles]) if troubles else "The server kept up: no backlog grew."


def _on_backlogs(measured: pl.DataFrame, episodes: Sequence[Episode]) -> Iterator[str]:
    if episodes:
        worst = max(episodes, key=lambda one: one.longest_delay_s)
        times = "once," if len(episodes) == 1 else f"{len(episodes):,} times, worst"
        yield (
            f"The server fell behind {times} {between(worst.from_s, worst.to_s)}: "
            f"{worst.peak_backlog:,} requests were waiting, up to {duration(worst.longest_delay_s)} late."
        )
        if not episodes[-1].drained:
            yield "It was still behind when the trace ended."
    elif (late := measured.filter(pl.col("overdue") >= NOTICED_S).sort("overdue")).height:
        delay, at = duration(late["overdue"][-1]), moment(late["start"][-1])
        yield f"{counted(late.height, 'request')} came back over a second late, the worst by {delay}, at {at}."


def _on_stalls(measured: pl.DataFrame) -> Iterator[str]:
    """A pause hardly shows in the length of a long reply."""
    usual_gap = (pl.col("end") - pl.col("start") - pl.col("wait") - pl.col("stall")) / pl.col("reply")
    stalled = measured.filter(pl.col("stall") >= (_STALL_GAPS * usual_gap).clip(NOTICED_S)).sort("stall")
    if stalled.height:
        pause, at = duration(stalled["stall"][-1]), moment(stalled["start"][-1])
        yield f"{counted(stalled.height, 'stream')} stalled midway, the worst for {pause} in a request sent at {at}."


def on_saturation(full: Full | None) -> str:
    words = "The server set the pace, so read the throughput, not the latencies."
    if full is None:
        return f"{words} The run ended as soon as it had filled the server. Add --loop --duration 30s."
    words += (
        f" At full load, {between(full.from_s, full.to_s)}, it finished {number(full.requests_per_s)} requests/s and "
        f"{number(full.output_tokens_per_s)} output tokens/s."
    )
    if full.outlasted_filling:
        return words
    return f"{words} That is too brief to trust. Add --loop --duration {max(round(15 * full.fill_s), 30)}s."
