"""Whether a figure changed: by more than the floor, and in a way that noise does not explain.

Noise makes each side win some stretches of the trace, and a burst that both share makes neither win. Each test here
counts or bounds, and none divides by a spread of the side under test, so making that side worse can never help it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import bdtrc

from tracekit.analysis.compare.estimates import Estimate, metric_of
from tracekit.analysis.intervals import Floats
from tracekit.analysis.metric_table import Latency, Share

Word = Literal["better", "worse", "no real difference", "cannot tell"]
Runs = Sequence[Estimate | None]

CONFIDENCE = 0.99  # a dozen figures are read at once, so 95% would cry wolf
# Runs of one set-up differ by up to 5%, and a queue multiplies that. Three runs a side show it, so need less room.
FLOOR, REPEATED_FLOOR, ENOUGH_RUNS = 0.1, 0.05, 3
SHARE_FLOOR = 0.01
# A change by this factor is no noise even in one stretch, if it is also longer than a typical request.
FAR = 3
# A figure that is this much worse keeps a side from being called better, proven or not.
_DOUBTFUL = 1.5
# With repeats, a gap of this many times the range of the baseline's own runs is no noise.
_RANGES = 2
# Of the pairs of one run from each side, this share may disagree. That is none with three runs a side.
_ODD_PAIRS = 0.1
# A stretch has few requests, so it may swing by this many floors in a figure that did not change.
_STRETCH_NOISE = 2
_LEAST_MS = 1e-6  # tokens that came together are 0 ms apart


@dataclass(frozen=True)
class Change:
    """`change` and its `interval` are shares of the baseline, or differences where the figure is itself a share."""

    baseline: float | None
    value: float | None
    change: float | None = None
    interval: tuple[float, float] | None = None
    word: Word = "cannot tell"
    far: bool = False
    doubtful: bool = False  # it measured much worse, though that may be noise


def _is_beyond_chance(wins: float, losses: float) -> bool:
    """The sign test."""
    return bool(wins > 0 and bdtrc(round(wins) - 1, round(wins + losses), 0.5) < (1 - CONFIDENCE) / 2)


@dataclass(frozen=True)
class _Scale:
    """Puts a figure on a scale on which changes add up, and up is worse."""

    is_share: bool
    sign: int

    def of(self, values: Sequence[float] | Floats | float) -> Floats:
        scaled: Floats = self.sign * (np.asarray(values) if self.is_share else np.log(np.maximum(values, _LEAST_MS)))
        return scaled

    def change(self, step: float) -> float:
        return float(self.sign * step if self.is_share else np.expm1(self.sign * step))


def change_in(figure: str, baseline: Runs, other: Runs, floor: float, typical_ms: float) -> Change:
    """From each run's estimate. `typical_ms` is the quicker side's median E2E."""
    ours, theirs = ([run for run in side if run] if all(side) else [] for side in (baseline, other))
    before, after = (float(np.mean([run.value for run in side])) if side else None for side in (ours, theirs))
    if before is None or after is None:
        return Change(before, after)
    metric = metric_of(figure)[0]
    scale = _Scale(isinstance(metric, Share), 1 if isinstance(metric, Latency) or metric.better == "lower" else -1)
    finite_before, finite_after = (float(np.mean([run.finite or run.value for run in side])) for side in (ours, theirs))
    with np.errstate(invalid="ignore"):  # infinity less infinity is NaN, which passes no test
        doubtful = not scale.is_share and bool(scale.of(finite_after) - scale.of(finite_before) > math.log(_DOUBTFUL))
        if before == after == math.inf:
            return Change(before, after, doubtful=doubtful)
        step = float(scale.of(after) - scale.of(before))
        evidence = _Evidence(ours, theirs, scale, SHARE_FLOOR if scale.is_share else floor)
        if not all(run.is_solid for run in ours + theirs):
            return Change(before, after, scale.change(step), doubtful=doubtful)
        far = evidence.is_far(step) and (not isinstance(metric, Latency) or typical_ms < abs(after - before))
        word = evidence.word(step, far)
        low, high = sorted(map(scale.change, evidence.range(step)))
    # Requests that never failed do not show that none can.
    interval = None if scale.is_share and low == high else (low, high)
    return Change(before, after, scale.change(step), interval, word, far, doubtful)


class _Evidence:
    """How much worse the other side is, between each pair of runs and in each stretch."""

    def __init__(self, baseline: list[Estimate], other: list[Estimate], scale: _Scale, floor: float) -> None:
        self._sides, self._scale, self._floor = (baseline, other), scale, floor
        before, after = (scale.of([run.value for run in side]) for side in self._sides)
        self._repeats, self._baseline_range = min(len(before), len(after)), np.ptp(before)
        self._pairs = np.nan_to_num(np.subtract.outer(after, before), posinf=math.inf, neginf=-math.inf)
        before, after = (scale.of(np.mean([run.stretches for run in side], axis=0)) for side in self._sides)
        stretches = after - before
        self._stretches = np.sort(stretches[~np.isnan(stretches)])

    def _least(self, step: float) -> float:
        """The floor, on the scale: 10% up is a smaller step than 10% down."""
        return (
            self._floor
            if self._scale.is_share
            else abs(math.log1p(math.copysign(self._floor, self._scale.change(step))))
        )

    def _gap(self, step: float) -> float:
        """By how much the sides' nearest runs are apart, in the direction of `step`."""
        return float(np.quantile(np.sign(step) * self._pairs, _ODD_PAIRS, method="lower"))

    def is_far(self, step: float) -> bool:
        if not self._scale.is_share:
            return math.log(FAR) < self._gap(step) and abs(step) < math.inf
        fewer, more = sorted(float(np.mean([run.count for run in side])) for side in self._sides)
        return more > FAR * fewer and _is_beyond_chance(more, fewer)

    def word(self, step: float, far: bool) -> Word:
        least, gap = self._least(step), self._gap(step)
        along = np.sign(step) * self._stretches
        # A stretch bears a change out only past the floor, but speaks against it from a quarter of that.
        is_widespread = _is_beyond_chance(np.sum(along > least), np.sum(along < -least / 4))
        is_repeated = self._repeats >= ENOUGH_RUNS and gap > _RANGES * self._baseline_range
        if abs(step) > least and gap > least / 2 and (is_widespread or is_repeated or far):
            return "worse" if step > 0 else "better"
        is_slight = abs(step) <= (least if self._repeats >= ENOUGH_RUNS else least / 2)
        is_narrow = max(map(abs, self.range(step))) <= (least if self._repeats > 1 else _STRETCH_NOISE * least)
        return "no real difference" if is_slight and is_narrow else "cannot tell"

    def range(self, step: float) -> tuple[float, float]:
        """Over the pairs of runs if both sides have repeats. Otherwise over the middle half of the stretches."""
        values, outer = (self._pairs, _ODD_PAIRS) if self._repeats > 1 else (self._stretches, 0.25)
        if not values.size:
            return step, step
        low, high = np.quantile(values, outer, method="lower"), np.quantile(values, 1 - outer, method="higher")
        return min(float(low), step), max(float(high), step)
