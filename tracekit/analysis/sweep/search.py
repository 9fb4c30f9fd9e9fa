"""The search for the heaviest load that a server bears: stride until it is bracketed, then halve the gap."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracekit.analysis.sweep.steps import Step

# The search ends when the gap is this narrow, or, once it has taken its usual steps, that narrow.
_CLOSE, _CLOSE_ENOUGH = 1.05, 1.1
# A step that brings less than this gain in throughput has found the most that the trace can offer.
_LEAST_GAIN = 1.05


@dataclass(frozen=True)
class Levels:
    """Where a search starts, and how it moves. By default it finds any limit from 1/128 to 128 times the start."""

    start: float
    least: float
    most: float
    whole: bool = False  # as a concurrency is
    inverse: bool = False  # a lower level is the heavier load, as with replicas
    strides: tuple[float, ...] = (4, 8, 4)  # the last one repeats
    usual_steps: int = 8

    def near(self, predicted: float) -> "Levels":
        """Three steps confirm a prediction that is right within 5%. The strides grow in case it is far off."""
        return replace(self, start=predicted, strides=(1.09, 1.09, 1.5, 4), usual_steps=3)


def replica_levels(start: int, most: int) -> Levels:
    return Levels(start, 1, most, whole=True, inverse=True, strides=(2,))


def bracket(steps: Sequence[Step], *, inverse: bool = False) -> tuple[Step | None, Step | None]:
    """The heaviest step that passed, and the next heavier one."""
    ordered = sorted(steps, key=lambda step: step.level, reverse=inverse)
    best = next((step for step in reversed(ordered) if step.outcome == "passed"), None)
    heavier = ordered[ordered.index(best) + 1 :] if best else ordered
    return best, heavier[0] if heavier else None


def next_level(steps: Sequence[Step], levels: Levels) -> float | None:
    """None once the search is over."""
    best, limit = bracket(steps, inverse=levels.inverse)
    stride = levels.strides[min(len(steps), len(levels.strides)) - 1]
    heavier = 1 / stride if levels.inverse else stride
    if best and limit:
        # Replicas are found to the last one, so their gap is never close.
        if 1 < limit.level / best.level <= (_CLOSE if len(steps) < levels.usual_steps else _CLOSE_ENOUGH):
            return None
        level = math.sqrt(best.level * limit.level)
    elif best:
        if not levels.whole and stride > _CLOSE_ENOUGH and _has_levelled_off(steps):
            return None
        level = _stride(best.level, heavier, levels)
    elif limit:
        level = _stride(limit.level, 1 / heavier, levels)
    else:
        return levels.start
    level = round(level) if levels.whole else float(f"{level:.3g}")
    return None if any(step.level == level for step in steps) else level


def _stride(level: float, factor: float, levels: Levels) -> float:
    """A whole level moves by at least one. A start that is out of bounds goes no further out."""
    if factor > 1:
        return min(max(level * factor, level + levels.whole), max(levels.most, level))
    return max(min(level * factor, level - levels.whole), min(levels.least, level))


def _has_levelled_off(steps: Sequence[Step]) -> bool:
    """A closed loop goes no faster than its replies, however high the speed."""
    before, after = ([None, *(step.requests_per_s for step in steps)])[-2:]
    return bool(before and after and after < _LEAST_GAIN * before)


def possible_searches(levels: Levels) -> Iterator[list[float]]:
    """The levels that a search would try, for limits all over its range."""
    for limit in np.geomspace(min(levels.least, levels.start) / 2, max(levels.most, levels.start) * 2, 500):
        steps: list[Step] = []
        while level := next_level(steps, levels):
            steps.append(Step(level, "passed" if (level <= limit) != levels.inverse else "failed", []))
        yield [step.level for step in steps]
