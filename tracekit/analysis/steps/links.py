"""Weighs the evidence that two streams came from one engine.

Streams of one engine stay the same number of tokens apart, tick close together, and stall together. Streams of two
engines drift apart, and one stalls for a prefill while the other goes on.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Floats, Ints, distinct
from tracekit.analysis.steps.ticks import Ticks, stream_keys, time_order

_PROBES = (0.0, 0.3, 0.8)  # the places in a stream at which its neighbours in time are looked up
_STARTED_BEFORE = (1, 2, 3)  # also compared: so many streams back, in order of their first tokens
_COMPARED_TICKS = 12
_PAIRS_AT_ONCE, _MOST_THREADS = 20_000, 4

# Times below are shares of a step, and evidence is a log of odds.
_SLIPPED = 0.75  # two streams whose distance changed by more are no longer in the same step
_CLOSEST = 0.01  # below this, a smaller distance says no more
NO_EVIDENCE = -3.0  # for a pair that stayed in step, and has no other sign in its favour
_SLIP_EVIDENCE = -10.0
_BACK_IN_PHASE = 1.0  # mean log odds, from which a slip was a preemption or held-back tokens
_LONG_OVERLAP_TICKS = 100  # ticks in a row are far from independent, so more add nothing
# A logistic regression on pairs whose engines were known: vLLM with data parallelism, and simulated replicas.
_PRIOR = -4.1
_WEIGHTS = {"nearness": 0.7, "in_phase": 0.7, "overlap": -0.8, "stalled_together": 1.0, "held_up": 1.8}


@dataclass(frozen=True)
class Links:
    """Pairs of streams, and the evidence that the two share an engine. It is negative if they do not."""

    one: Ints
    other: Ints
    evidence: Floats

    def __add__(self, more: "Links") -> "Links":
        return Links(*(np.concatenate(both) for both in zip(vars(self).values(), vars(more).values(), strict=True)))


def pair_keys(one: Ints, other: Ints, count: int) -> Ints:
    """One number for a pair, in either order. `divmod` by `count` gives the pair back."""
    return np.asarray(np.minimum(one, other).astype(np.int64) * count + np.maximum(one, other))


class Comparer:
    """Streams are numbered as `ticks.firsts` has them."""

    def __init__(self, ticks: Ticks) -> None:
        self._ticks = ticks
        self._keys = stream_keys(ticks, ticks.request, ticks.at_ns)
        # A count of steps, which goes on from stream to stream.
        self._counts = np.arange(len(ticks)) if ticks.is_speculative else np.cumsum(ticks.tokens, dtype=np.int64)
        self.from_ns, self.to_ns = ticks.at_ns[ticks.firsts], ticks.at_ns[ticks.lasts]
        gaps = (ticks.lasts - ticks.firsts)[:, None]
        later = ticks.firsts[:, None] + np.ceil(np.linspace(0.05, 1, 9) * gaps).astype(np.int64)
        # Each stream's usual step, from a sample. 0 for a stream of one tick.
        self.step_ns: Floats = np.median(ticks.at_ns[later] - ticks.at_ns[later - (gaps > 0)], axis=1)

    def started_together(self) -> Ints:
        """Pair keys, chosen without regard to how the streams tick."""
        order = np.argsort(self.from_ns)
        return np.concatenate([pair_keys(order[back:], order[:-back], len(order)) for back in _STARTED_BEFORE])

    def neighbours(self, stream: Ints, reach: int) -> Ints:
        """Pair keys of each stream with those that tick within `reach` places of it, at a few moments."""
        ticks = self._ticks
        by_time, place = self._time_order
        firsts, lasts = ticks.firsts[stream, None], ticks.lasts[stream, None]
        probes = np.minimum(firsts + 1 + (np.array(_PROBES) * (lasts - firsts)).astype(np.int64), lasts)
        near = by_time[np.clip(place[probes][:, :, None] + np.arange(-reach, reach + 1), 0, len(ticks) - 1)]
        found = np.searchsorted(ticks.request[ticks.firsts], ticks.request[near]).reshape(len(stream), -1)
        return distinct(pair_keys(stream[:, None], found, len(ticks.firsts)).ravel())

    @cached_property
    def _time_order(self) -> tuple[Ints, Ints]:
        return time_order(self._ticks)

    def links(self, pairs: Ints) -> Links:
        """Those of the pairs that overlap. No pair may come twice."""
        one, other = np.divmod(pairs, len(self.from_ns))
        is_later = self.from_ns[one] > self.from_ns[other]
        later, earlier = np.where(is_later, one, other), np.where(is_later, other, one)
        overlap = (later != earlier) & (self.from_ns[later] < self.to_ns[earlier])
        later, earlier = later[overlap], earlier[overlap]
        parts = [slice(at, at + _PAIRS_AT_ONCE) for at in range(0, len(later), _PAIRS_AT_ONCE)]
        with ThreadPoolExecutor(min(pl.thread_pool_size(), _MOST_THREADS)) as threads:  # numpy lets go of the GIL
            evidence = threads.map(lambda part: self._evidence(later[part], earlier[part]), parts)
            return Links(later, earlier, np.concatenate([[], *evidence]))

    def _evidence(self, later: Ints, earlier: Ints) -> Floats:
        ticks, step_ns = self._ticks, np.maximum(self.step_ns[earlier], 1)
        # From the second tick on, since some engines give the first in a step of its own.
        first = np.minimum(ticks.firsts[later] + 1, ticks.lasts[later])
        shared = np.maximum(self._after(later, self.to_ns[earlier]) - first, 1)
        spread = np.linspace(0, 1, _COMPARED_TICKS)
        own = first[:, None] + (spread * (shared - 1)[:, None]).round().astype(np.int64)
        at_ns = ticks.at_ns[own]
        nearest, phase_odds = self._phases(earlier[:, None], at_ns)

        in_step = np.searchsorted(
            self._counts, self._counts[nearest[:, :1]] + self._counts[own] - self._counts[own[:, :1]]
        )
        distance_ns = at_ns - ticks.at_ns[np.minimum(in_step, ticks.lasts[earlier, None])]
        usual_ns = np.median(distance_ns, axis=1)
        changes = np.abs(distance_ns - usual_ns[:, None]) / step_ns[:, None]
        # How far the stream is from an even clock: by so much would its distance from another engine have changed.
        progress = (own - own[:, :1]) / np.maximum(shared - 1, 1)[:, None]
        uneven = _second_largest(at_ns - at_ns[:, :1] - progress * (at_ns[:, -1:] - at_ns[:, :1])) / step_ns
        # The prefill with which it joined the batch has held up the other stream.
        before = np.maximum(nearest[:, 0] - 2, ticks.firsts[earlier])
        held_up = (ticks.at_ns[nearest[:, 0]] - ticks.at_ns[before]) / step_ns - (nearest[:, 0] - before)

        phase, overlap = phase_odds.mean(axis=1), np.minimum(shared, _LONG_OVERLAP_TICKS)
        signs = {
            "nearness": -np.log(np.abs(usual_ns) / step_ns + _CLOSEST / 2),
            "in_phase": phase.clip(0) * np.sqrt(overlap),
            "overlap": np.log(overlap),
            "stalled_together": np.log((uneven + _CLOSEST) / (4 * np.median(changes, axis=1) + _CLOSEST)).clip(0),
            "held_up": np.log1p(4 * held_up.clip(0, 2)),
        }
        # Much jitter hides every other sign, but not that the two stayed in step through a stall.
        least = np.where(uneven > _SLIPPED, NO_EVIDENCE + 1, NO_EVIDENCE)
        in_step_evidence = np.maximum(_PRIOR + sum(_WEIGHTS[name] * signs[name] for name in signs), least)
        slipped_evidence = np.where(phase > _BACK_IN_PHASE, phase, _SLIP_EVIDENCE)
        return np.asarray(np.where(_second_largest(changes) < _SLIPPED, in_step_evidence, slipped_evidence))

    def _after(self, stream: Ints, at_ns: Ints) -> Ints:
        """The stream's first tick after each time."""
        request = self._ticks.request[self._ticks.firsts[stream]]
        return np.asarray(np.searchsorted(self._keys, stream_keys(self._ticks, request, at_ns), "right"))

    def _phases(self, stream: Ints, at_ns: Ints) -> tuple[Ints, Floats]:
        """The stream's nearest tick to each time, and the log odds that so near a tick is no chance.

        By chance, the distance is even over 0 to 0.5 of a step. On one engine it is small, by how much is not known,
        so it is taken as even over the logarithm. A stream that is silent for long may be out of the batch.
        """
        ticks = self._ticks
        after = np.clip(self._after(stream, at_ns), ticks.firsts[stream] + 1, ticks.lasts[stream])
        before_ns, after_ns = np.abs(at_ns - ticks.at_ns[after - 1]), np.abs(ticks.at_ns[after] - at_ns)
        step_ns = np.maximum(self.step_ns[stream], 1)
        distance = np.minimum(before_ns, after_ns) / step_ns
        odds = 0.5 / (distance + _CLOSEST) / np.log(1 + 0.5 / _CLOSEST)
        return after - (before_ns < after_ns), np.where(distance > 1, 0.0, np.log(odds))


def _second_largest(deviations: np.ndarray) -> Floats:
    """Of each row's sizes, so that one late chunk does not count."""
    return np.asarray(np.sort(np.abs(deviations), axis=1)[:, -2], np.float64)
