"""What can make a side look faster than it is."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.compare.sides import WHOLE_ENDINGS, Side
from tracekit.analysis.pace import KEPT_PACE, pace
from tracekit.analysis.render.view import percent
from tracekit.analysis.verdict.client import judge_client
from tracekit.analysis.verdict.load import judge_load

# Half the floor of the error rate, and of a latency: past these, doing less can explain a gain.
_MORE_UNFINISHED = 0.005
_LESS_WORK = 0.95
BASELINE = "A"


@dataclass(frozen=True)
class Remark:
    side: str
    kind: str
    words: str
    withholds: bool = False  # the side did less than the other, so it is not called better


@dataclass(frozen=True)
class Conduct:
    """How a side's runs went. Shares are of its measured requests."""

    side: Side
    label: str
    lost: float
    cancelled: float
    unpaired: float
    pace: float  # the share of the schedule's speed that it kept
    overloaded: bool
    client_behind: bool
    tokens: pl.DataFrame  # of each paired request that was ok


def conduct_of(side: Side, label: str, paired: list[pl.DataFrame]) -> Conduct:
    measured = pl.concat(run.measured.select("status", "error_kind") for run in side.runs)
    replays = [run for run in side.runs if not run.recorded]
    lengths = pl.concat(rows.filter(metrics.is_ok()).select("id", "input_tokens", "output_tokens") for rows in paired)
    lost, cancelled = measured.select(metrics.is_lost().mean(), cancelled=pl.col("status").eq("cancelled").mean()).row(
        0
    )
    return Conduct(
        side,
        label,
        lost,
        cancelled,
        unpaired=1 - sum(rows.height for rows in paired) / measured.height,
        pace=sum(min(pace(rows) or 1, 1) for rows in paired) / len(paired),
        overloaded=any(judge_load(run.requests, scheduled=run.scheduled).verdict == "overloaded" for run in replays),
        client_behind=any(judge_client(run.measured).verdict == "behind" for run in replays),
        tokens=lengths.group_by("id").mean(),
    )


def remarks_on(own: Conduct, other: Conduct) -> Iterator[Remark]:
    def remark(kind: str, words: str, withholds: bool = False) -> Remark:
        withholds = withholds and own.label != BASELINE  # the other side's losses always stand
        ending = f". So it is not called better than {other.label}." if withholds else "."
        return Remark(own.label, kind, f"{own.label} {words}{ending}", withholds)

    if own.lost:
        words = f"failed or skipped {percent(own.lost)} of its requests, which count as infinitely slow"
        yield remark("failures", words, own.lost > other.lost + _MORE_UNFINISHED)
    if own.unpaired:
        words = f"has {percent(own.unpaired)} of its requests left out: not every run saw them to their end"
        more_cancelled = own.cancelled > other.cancelled + _MORE_UNFINISHED
        yield remark("unpaired", f"{words}. It cancelled more" if more_cancelled else words, more_cancelled)
    if own.overloaded:
        yield remark(
            "overloaded", "was overloaded, so its latencies would be higher in a longer run", not other.overloaded
        )
    if own.pace < max(KEPT_PACE, _LESS_WORK * other.pace):
        words = (
            f"got less load than was asked for: turns wait for replies, so they came at {percent(own.pace)} of the pace"
        )
        yield remark("fell_behind", words, own.pace < _LESS_WORK * other.pace)
    both = own.tokens.join(other.tokens, on="id")
    for name, column in (("replies", "output_tokens"), ("prompts", "input_tokens")):
        mine, theirs = both.select(column, f"{column}_right").drop_nulls().sum().row(0)
        if mine < _LESS_WORK * theirs:
            # Another tokenizer counts the same prompt differently, which is no fault.
            yield remark(f"shorter_{name}", f"had {name} {percent(1 - mine / theirs)} shorter", name == "replies")
    if own.client_behind:
        yield remark("client_behind", "had a client that was behind: its figures partly measure tracekit")
    for run in own.side.runs:
        if run.ended not in WHOLE_ENDINGS:
            yield remark("ended_early", f"ended early ({run.ended.replace('_', ' ')}) in {run.path}")
        if run.source and run.source.info.prediction and not run.source.info.prediction.trusted:
            yield remark("untrusted", f"is a prediction that is not trusted. The report of {run.path} says why")
        if run.recorded:
            yield remark("recorded", "is a recording: it has no ITL, and its TPOT is an estimate from TTFT and E2E")
    if own.side.left_out:
        yield remark("ended_early", f"is without {', '.join(own.side.left_out)}, which did not finish")
