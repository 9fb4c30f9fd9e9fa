"""Cuts one replica's ticks into steps, and says which requests were in each step's batch."""

from dataclasses import dataclass

import numpy as np

from tracekit.analysis.steps.arrays import Flags, Ints, covering, expand, group_ends, ratio, totals
from tracekit.analysis.steps.ticks import Ticks, time_order

_SILENCE_SHARE = 0.7  # of a short step. A bunch can take a while to write, but has no hole so long in it
_LEAST_MISSED_STEPS = 2  # jitter can put a tick into the next step, but hardly further


@dataclass(frozen=True)
class Streams:
    """What the requests frame knows, by row."""

    sent_ns: Ints
    input_tokens: Ints
    output_tokens: Ints  # of one choice; 0 if unknown
    hidden_tokens: Ints
    choices: Ints
    least_cached: Ints  # these two are equal where the server gave a count
    most_cached: Ints


@dataclass(frozen=True)
class Stays:
    """A request's unbroken time in the batch. It begins with a prefill, and a preempted request has several.

    Sorted by `first_step`, which is the order in which their prefills ended.
    """

    request: Ints
    first_step: Ints  # ends its prefill, and gives a token
    last_step: Ints
    tokens_before: Ints  # the output of its earlier stays
    tokens: Ints
    ready_ns: Ints  # when it was sent, or when it left the batch


@dataclass(frozen=True)
class Batches:
    """One entry for each step."""

    end_ns: Ints
    decodes: Ints
    context_tokens: Ints
    running: Ints  # requests in mid-reply. Unlike `decodes`, it counts those that wait for a step that only prefills
    stays: Stays
    in_step_share: float  # of ticks that came in the step in which they were due


def find_batches(ticks: Ticks, streams: Streams) -> Batches:
    step, end_ns = _bunches(ticks)
    if not ticks.is_speculative:
        step, end_ns = _with_merged_steps(ticks, step, end_ns)
    missed = _missed_steps(ticks, step, _has_any(step[~ticks.is_first], len(end_ns)))
    opens_stay = ticks.is_first | _returns(ticks, missed, streams)
    is_decoding = _has_any(step[~opens_stay], len(end_ns))
    is_decoding |= ~_has_any(step, len(end_ns))  # a merged step has no tick of its own
    stays = _stays(ticks, step, opens_stay, end_ns, streams)

    def over_stays(values: np.ndarray) -> np.ndarray:
        weighted = values * streams.choices[stays.request]
        return covering(stays.first_step + 1, stays.last_step + 1, weighted, len(end_ns))

    # A stay's context grows evenly over its decoding steps.
    decoded = np.cumsum(is_decoding)
    growth = ratio(stays.tokens - 1, decoded[stays.last_step] - decoded[stays.first_step])
    at_step_zero = streams.input_tokens[stays.request] + stays.tokens_before - growth * decoded[stays.first_step]
    context = over_stays(at_step_zero) + over_stays(growth) * decoded
    running = over_stays(np.ones(len(growth))).round().astype(np.int64)
    in_step = 1 - np.count_nonzero(missed > 0) / max(len(ticks) - len(ticks.firsts), 1)
    return Batches(
        end_ns, running * is_decoding, context.round().astype(np.int64) * is_decoding, running, stays, in_step
    )


def _bunches(ticks: Ticks) -> tuple[Ints, Ints]:
    """Each tick's step, and each step's end. A step is over after a silence, or when a request comes again."""
    count = len(ticks)
    by_time, place = time_order(ticks)
    at_ns = ticks.at_ns[by_time]
    comes_again = np.append(place[1:], np.int32(count))
    comes_again[ticks.lasts] = count
    first_repeat = np.minimum.accumulate(comes_again[by_time][::-1])[::-1]  # among the ticks from each place on

    opens = np.ones(count, np.bool_)
    opens[1:] = np.diff(at_ns) > _SILENCE_SHARE * ticks.short_step_ns
    starts = np.flatnonzero(opens)
    ends = group_ends(starts, count)
    has_repeat = first_repeat[starts] <= ends
    for start, end in zip(starts[has_repeat].tolist(), ends[has_repeat].tolist(), strict=True):
        while (start := first_repeat.item(start)) <= end:
            opens[start] = True
    return (np.cumsum(opens, dtype=np.int32) - 1)[place], at_ns[opens]


def _with_merged_steps(ticks: Ticks, step: Ints, end_ns: Ints) -> tuple[Ints, Ints]:
    """Put back the steps whose tokens a late front end or client handed over together with the next step's."""
    several = np.flatnonzero((ticks.tokens > 1) & ~ticks.is_first)
    surplus = np.maximum(ticks.tokens[several] - (step[several] - step[several - 1]), 0)
    members = np.bincount(step[~ticks.is_first], minlength=len(end_ns))
    is_agreed = 2 * totals(step[several], surplus > 0, len(end_ns)) > members
    merged = np.zeros(len(end_ns), np.int64)
    # The most, since a request that ended meanwhile has fewer tokens.
    np.maximum.at(merged, step[several], surplus * is_agreed[step[several]])
    # A parser that holds tokens back also hands over several, but no time has passed for them.
    room = np.diff(end_ns, prepend=end_ns[0]) / max(ticks.short_step_ns, 1)
    merged = np.minimum(merged, np.maximum(np.ceil(room) - 1, 0).astype(np.int64))
    if not merged.any():
        return step, end_ns
    renumbered = np.cumsum(merged + 1) - 1
    every_end = np.interp(np.arange(renumbered[-1] + 1), renumbered, end_ns).astype(np.int64)
    return renumbered.astype(np.int32)[step], every_end


def _has_any(step: Ints, steps: int) -> Flags:
    seen = np.zeros(steps, np.bool_)
    seen[step] = True
    return seen


def _missed_steps(ticks: Ticks, step: Ints, is_decoding: Flags) -> Ints:
    """How many more decoding steps than tokens have passed since the request's tick before."""
    decoded = np.cumsum(is_decoding, dtype=np.int32)[step]
    missed = np.diff(decoded, prepend=decoded[:1]) - ticks.tokens
    missed[ticks.firsts] = 0
    return missed


def _returns(ticks: Ticks, missed: Ints, streams: Streams) -> Flags:
    """The ticks with which a request came back to the batch."""
    returns = missed >= _LEAST_MISSED_STEPS
    # Without running usage, a parser that holds text back looks the same. Then the reply has tokens that no tick had.
    request = ticks.request[ticks.firsts]
    uncounted = streams.output_tokens[request] - streams.hidden_tokens[request]
    uncounted = uncounted - np.add.reduceat(ticks.tokens, ticks.firsts)
    was_held_back = 2 * uncounted > np.add.reduceat(missed * returns, ticks.firsts)
    returns[expand(ticks.firsts[was_held_back], (ticks.lasts - ticks.firsts + 1)[was_held_back])[1]] = False
    return returns


def _stays(ticks: Ticks, step: Ints, opens_stay: Flags, end_ns: Ints, streams: Streams) -> Stays:
    starts = np.flatnonzero(opens_stay)
    ends = group_ends(starts, len(ticks))
    request, is_return = ticks.request[starts], ~ticks.is_first[starts]
    hidden = np.where(is_return, 0, streams.hidden_tokens[request])
    tokens = np.add.reduceat(ticks.tokens, starts) + hidden
    before = np.cumsum(tokens) - tokens
    before -= np.maximum.accumulate(np.where(is_return, 0, before))
    ready_ns = np.where(is_return, end_ns[step[starts - 1]], streams.sent_ns[request])

    # A first chunk with several tokens stands for as many steps, if the engine was seen to make them.
    earlier_tokens = hidden + (0 if ticks.is_speculative else ticks.tokens[starts] - 1)
    earliest = np.minimum(np.searchsorted(end_ns, ready_ns, "right"), step[starts])
    first_step = np.maximum(step[starts] - earlier_tokens, earliest)
    order = np.lexsort((ready_ns, first_step))
    return Stays(request[order], first_step[order], step[ends][order], before[order], tokens[order], ready_ns[order])
