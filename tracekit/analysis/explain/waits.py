"""Divides each request's wait for its first token into the queue and the prefills around it.

A step with budget to spare, made while a request waits, shows that something other than prefills kept it out. The time
from the first such step to the last is its time in the queue, if the engine was then full and let it in when one left.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.analysis.explain.timeline import Timeline, between
from tracekit.analysis.steps.arrays import Flags, Floats, Ints, covering, opens_group
from tracekit.analysis.steps.bunches import Streams

_ADMISSION_STEPS = 3  # an engine plans ahead, so even a free place is given a step or two late
_SPARE_BUDGET_SHARE = 0.5  # of a large step's prefill tokens
_FULL_BATCH_SHARE = 0.9  # of the largest batch seen
_FULL_CONTEXT_SHARE = 0.7  # of the largest context seen. Shared prefixes and reserves blur the KV cache's true size


@dataclass(frozen=True)
class Waits:
    """Places on the timeline. Without any spare steps, `kept_from` and `kept_to` are both `to`."""

    request: Ints
    start: Floats
    kept_from: Floats
    kept_to: Floats
    to: Floats
    is_queue: Flags  # else nothing that can be seen kept it out

    def around_queue(self, by_step: Floats) -> Floats:
        return between(by_step, self.start, self.kept_from) + between(by_step, self.kept_to, self.to)


def find_waits(
    timeline: Timeline, streams: Streams, delay_ns: float, unanswered: Ints, unanswered_end_ns: Ints
) -> Waits:
    """Those of the requests that began, in the order of their stays, and then those of the `unanswered`."""
    stays, pieces = timeline.replica.batches.stays, timeline.replica.prefills.pieces
    is_first = stays.tokens_before == 0
    request = np.concatenate([stays.request[is_first], unanswered])
    gave_up = timeline.place(unanswered_end_ns)
    to = np.concatenate([stays.first_step[is_first] + 1, gave_up])
    admitted = np.concatenate([pieces.step[opens_group(pieces.stay)][is_first], gave_up.astype(np.int64)])
    start = np.minimum(timeline.place(streams.sent_ns[request] + delay_ns), to)

    spare = np.append(np.flatnonzero(_has_spare_budget(timeline)), len(timeline.decode_ns))
    first, stop = np.searchsorted(spare, start), np.searchsorted(spare, admitted)
    was_kept = stop - first >= _ADMISSION_STEPS
    kept_from = np.where(was_kept, spare[first], to)
    kept_to = np.where(was_kept, spare[stop - 1] + 1, to)

    is_full = _is_full(timeline, kept_from[was_kept], kept_to[was_kept], streams.input_tokens[request[was_kept]])
    was_full = 2 * between(is_full, kept_from, kept_to) >= kept_to - kept_from
    departures = np.bincount(stays.last_step, minlength=len(is_full))
    followed_one = between(departures, np.maximum(kept_to - _ADMISSION_STEPS, 0), np.maximum(admitted, kept_to)) > 0
    followed_one[np.count_nonzero(is_first) :] = True
    # SGLang holds back a reserve that shrinks with time, so it also lets requests in when none has left.
    is_queue = was_kept & was_full & (followed_one | (followed_one[was_kept].mean() > 0.5 if was_kept.any() else False))
    return Waits(request, start, kept_from, kept_to, to, is_queue)


def _has_spare_budget(timeline: Timeline) -> Flags:
    is_decoding = timeline.replica.batches.decodes > 0
    tokens = timeline.by_step(timeline.replica.prefills.pieces.tokens.astype(np.float64))
    mixed = tokens[is_decoding & (tokens > 0)]
    spare_tokens = _SPARE_BUDGET_SHARE * np.quantile(mixed, 0.9) if len(mixed) else 0
    return np.asarray(is_decoding & (tokens <= spare_tokens) & (timeline.paused_ns == 0))


def _is_full(timeline: Timeline, kept_from: Floats, kept_to: Floats, prompt_tokens: Ints) -> Flags:
    """By step: whether the batch was as large as it gets, or had no room for the prompts that waited."""
    batches = timeline.replica.batches
    starts, stops = kept_from.astype(np.int64), kept_to.astype(np.int64)
    steps = len(batches.end_ns)
    waiting = covering(starts, stops, np.ones(len(starts)), steps).round()
    mean_prompt = covering(starts, stops, prompt_tokens, steps) / np.maximum(waiting, 1)
    no_place = batches.running >= _FULL_BATCH_SHARE * batches.running.max()
    no_room = batches.context_tokens + mean_prompt >= _FULL_CONTEXT_SHARE * batches.context_tokens.max()
    return np.asarray(no_place | no_room | (batches.decodes == 0))
