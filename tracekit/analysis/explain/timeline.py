"""What one replica spent each step on, in a form that can be summed over any request's time there.

A place on the timeline counts steps: step 4 lasts from place 4 to place 5.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis.explain.pauses import paused_in_steps
from tracekit.analysis.explain.peers import Slowness
from tracekit.analysis.steps.arrays import Floats, Ints, Numbers, ratio, running_total, totals
from tracekit.analysis.steps.find import Replica
from tracekit.analysis.steps.prefills import work

_LEAST_MISS_TOKENS = 256  # caches keep whole blocks, and the trace's counts are not quite the server's


@dataclass(frozen=True)
class Timeline:
    replica: Replica
    decode_ns: Floats  # by step
    paused_ns: Floats
    slow_ns: Floats | None  # the part that a healthy replica would not have needed
    missed_tokens: Ints  # by stay: what an ideal cache would have spared it
    # By piece of a prefill: its part in the time that the step held up those who waited, and those who were running.
    held_ns: Floats
    stretch_ns: Floats

    def place(self, at_ns: Numbers) -> Floats:
        end_ns, duration_ns = self.replica.batches.end_ns, self.replica.duration_ns
        step = np.minimum(np.searchsorted(end_ns, at_ns), len(end_ns) - 1)
        return np.asarray(step + 1 - np.clip((end_ns[step] - at_ns) / np.maximum(duration_ns[step], 1), 0, 1))

    def share_of_pieces(self, kind: str) -> Floats:
        """How much of each piece was a prompt that had to be computed, a cache miss, or a preempted request's."""
        stay = self.replica.prefills.pieces.stay
        is_return = self.replica.batches.stays.tokens_before[stay] > 0
        missed = (self.missed_tokens / self.replica.prefills.tokens)[stay]
        shares = {"prompt": (1 - missed) * ~is_return, "cache_miss": missed, "preempted": is_return}
        return np.asarray(shares[kind], np.float64)

    def by_step(self, of_pieces: Floats) -> Floats:
        return totals(self.replica.prefills.pieces.step, of_pieces, len(self.decode_ns))


def between(by_step: Numbers, start: Numbers, stop: Numbers) -> Floats:
    """The sum from each place `start` to each place `stop`. A step that is cut counts in part."""
    before = running_total(by_step)

    def up_to(place: Numbers) -> Floats:
        step = np.minimum(place.astype(np.int64), len(by_step) - 1)
        return np.asarray(before[step] + (place - step) * by_step[step])

    return np.maximum(up_to(stop) - up_to(start), 0)


def timeline_of(replica: Replica, needed_tokens: Ints, slowness: Slowness | None, unstreamed: pl.DataFrame) -> Timeline:
    """`needed_tokens` is what each request would have had to compute beside an ideal cache."""
    prefills, stays = replica.prefills, replica.batches.stays
    decode_ns = replica.decode_ns * slowness.drift if slowness else replica.decode_ns
    stretch_ns = np.clip(replica.duration_ns - decode_ns, 0, prefills.step_ns)
    paused_ns = paused_in_steps(replica, replica.duration_ns - decode_ns - stretch_ns, unstreamed)
    slow_ns = (replica.duration_ns - paused_ns) * (1 - 1 / slowness.factor) if slowness else None

    missed = prefills.tokens - needed_tokens[stays.request]
    missed = missed * (missed >= _LEAST_MISS_TOKENS) * (stays.tokens_before == 0)
    step, amount = prefills.pieces.step, work(prefills.pieces.past_tokens, prefills.pieces.tokens)
    part = ratio(amount, totals(step, amount, len(decode_ns))[step])
    held_ns = np.minimum(stretch_ns + decode_ns, replica.duration_ns)
    return Timeline(replica, decode_ns, paused_ns, slow_ns, missed, part * held_ns[step], part * stretch_ns[step])
