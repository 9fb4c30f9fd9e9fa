"""The verdict on one side against the baseline, and its sentence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tracekit.analysis.compare.changes import FAR, Change
from tracekit.analysis.compare.estimates import metric_of
from tracekit.analysis.compare.figures import ComparisonWord
from tracekit.analysis.metric_table import HEADLINES, Cost, Rate, Share

MEDIANS = tuple(f"{latency.name}_p50" for latency in HEADLINES)

Changes = Mapping[str, Change]


def without_small_gains(changes: Changes) -> dict[str, Change]:
    """For a side that had it easier, which can explain a gain in speed but not a far one. Losses always stand."""
    return {
        figure: replace(change, word="cannot tell")
        if change.word == "better" and not change.far and not isinstance(metric_of(figure)[0], Share)
        else change
        for figure, change in changes.items()
    }


def _deciding(changes: Changes) -> dict[str, Change]:
    return {figure: change for figure, change in changes.items() if getattr(metric_of(figure)[0], "decides", True)}


def _with_word(changes: Changes, word: str) -> list[str]:
    return [figure for figure, change in _deciding(changes).items() if change.word == word]


def _doubts(changes: Changes) -> list[str]:
    return [figure for figure, change in changes.items() if change.doubtful and change.word != "worse"]


def verdict_on(changes: Changes, *, had_it_easier: bool) -> ComparisonWord:
    gains, losses, doubts = _with_word(changes, "better"), _with_word(changes, "worse"), _doubts(changes)
    if gains:
        return "mixed" if losses or doubts or had_it_easier else "better"
    if losses:
        return "worse"
    medians = {changes[figure].word for figure in MEDIANS if changes[figure].change is not None}
    return "no real difference" if medians == {"no real difference"} and not doubts else "cannot tell"


def verdict_words(side: str, verdict: ComparisonWord, changes: Changes) -> str:
    gains, losses, doubts = (
        _sizes(figures, changes)
        for figures in (_with_word(changes, "better"), _with_word(changes, "worse"), _doubts(changes))
    )
    if verdict in ("better", "worse"):
        return f"{side} is {verdict} than A: {gains or losses}."
    if verdict == "mixed":
        but = f"worse in {losses}" if losses else f"may be worse in {doubts}" if doubts else "had less to do"
        return f"{side} is better than A in {gains}, but {but}."
    medians = _sizes([figure for figure in MEDIANS if changes[figure].change is not None], changes)
    if verdict == "no real difference":
        return f"No real difference between {side} and A: {medians}."
    words = f"Cannot tell whether {side} is better or worse than A{': ' if medians else ''}{medians}."
    return f"{words} It may be worse in {doubts}." if doubts else words


def title_of(figure: str) -> str:
    metric, statistic = metric_of(figure)
    if isinstance(metric, Cost):
        return f"cost of {metric.title}"
    return f"{metric.title} {statistic}" if statistic else metric.title


def signed(figure: str, change: float) -> str:
    if isinstance(metric_of(figure)[0], Share):
        return f"{change * 100:+z,.1f} pt"
    return "+inf" if change == math.inf else f"{change * 100:+z,.1f}%"


def _sizes(figures: Sequence[str], changes: Changes) -> str:
    """The first figure of each metric, and the one that changed most if it did so by far more."""

    def factor(figure: str) -> float:
        ratio = 1 + (changes[figure].change or 0)
        return max(ratio, 1 / ratio) if 0 < ratio < math.inf else 0

    firsts: dict[object, str] = {}
    for figure in sorted(figures, key=lambda figure: not factor(figure)):  # those with a finite size come first
        metric = metric_of(figure)[0]
        # Rates move together, and so do costs.
        firsts.setdefault(type(metric) if isinstance(metric, Rate | Cost) else metric, figure)
    named = set(firsts.values())
    if figures and factor(largest := max(figures, key=factor)) > FAR * max(map(factor, named)):
        named.add(largest)
    return ", ".join(f"{title_of(figure)} {_size(figure, changes[figure])}" for figure in figures if figure in named)


def _size(figure: str, change: Change) -> str:
    if change.change is None or math.inf in (change.baseline, change.value):
        return "(failed requests decide it)"
    if isinstance(metric_of(figure)[0], Share):
        return f"{change.baseline:.1%} to {change.value:.1%}"
    return f"{1 + change.change:,.1f}x" if 1 + change.change >= FAR else f"{change.change:+z.0%}"
