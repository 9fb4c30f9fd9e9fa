"""Places each prompt's tokens in the steps that computed them.

A prefill ends in the step that gives its first token. If it was too long for one step, it also filled the stretched
steps just before. Such steps and the one that ends them are a span. Spans that hand work on to each other are a train.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.analysis.steps.arrays import (
    Flags,
    Floats,
    Ints,
    Numbers,
    distinct,
    group_ends,
    opens_group,
    ratio,
    running_total,
    totals,
)
from tracekit.analysis.steps.bunches import Batches, Streams
from tracekit.analysis.steps.pace import STRETCHED

# At this depth a token's attention costs as much as the rest of it. It is 30,000 for Llama 3 8B, and 53,000 for 70B.
_ATTENTION_PARITY_TOKENS = 30_000
MOST_OVER_PRICE = 2.0  # a prefill may take this many times its price; what is beyond was something else
_HANDOVER_SHARE = 0.15  # a span that is further than this from its price shared a step with its neighbour
_LEAST_SPANS = 5


@dataclass(frozen=True)
class PrefillChunks:
    """The part of one prefill that one step computed. Sorted by step, and by stay."""

    step: Ints
    stay: Ints
    past_tokens: Ints  # of its prompt, cached or computed before
    tokens: Ints


@dataclass(frozen=True)
class Prefills:
    pieces: PrefillChunks
    tokens: Ints  # by stay
    price_ns: float  # of one unit of `work`
    step_ns: Floats  # by step: the time that it spent on prefills


def work(past_tokens: Numbers, tokens: Numbers) -> Floats:
    """Tokens, each counted as more for the attention that it pays to those before it."""
    return np.asarray(tokens * (1 + (past_tokens + tokens / 2) / _ATTENTION_PARITY_TOKENS))


def place_prefills(
    batches: Batches, streams: Streams, duration_ns: Ints, decode_ns: Floats, slack_ns: float
) -> Prefills:
    """`decode_ns` is what each step would have taken with no prefill, and `slack_ns` is one plain step."""
    stays, steps = batches.stays, len(duration_ns)
    extra_ns = np.maximum(duration_ns - decode_ns, 0)
    span_starts = np.flatnonzero(opens_group(stays.first_step))
    span_of_stay = np.cumsum(opens_group(stays.first_step)) - 1
    last_steps, ready_ns = stays.first_step[span_starts], stays.ready_ns[span_starts]
    # A request that came during a step was too late for it.
    closed_ns = batches.end_ns - duration_ns + np.minimum(duration_ns // 2, round(slack_ns))
    step, span = _span_steps(last_steps, ready_ns, closed_ns, duration_ns > STRETCHED * decode_ns)
    span_ns = totals(span, extra_ns[step], len(last_steps))

    prompt = streams.input_tokens[stays.request] + stays.tokens_before
    is_return = stays.tokens_before > 0
    least = np.maximum(prompt - np.where(is_return, prompt, streams.most_cached[stays.request]), 1)
    most = np.maximum(prompt - np.where(is_return, 0, streams.least_cached[stays.request]), least)
    least_work, most_work = (np.add.reduceat(work(prompt - tokens, tokens), span_starts) for tokens in (least, most))
    price_ns = _price_ns(span_ns, least_work, most_work, batches.running[last_steps] > 0)
    # Where the server does not say how much was cached, the time that the span took does.
    computed = np.clip(ratio(span_ns - price_ns * least_work, price_ns * (most_work - least_work)), 0, 1)
    tokens = (least + computed[span_of_stay] * (most - least)).round().astype(np.int64)
    cost_ns = price_ns * np.add.reduceat(work(prompt - tokens, tokens), span_starts)

    takes_over = np.zeros(len(last_steps), np.bool_)
    first_steps = step[opens_group(span)]
    is_adjacent = (first_steps[1:] == last_steps[:-1] + 1) & (ready_ns[1:] < closed_ns[last_steps[:-1]])
    surplus_ns, margin_ns = span_ns - cost_ns, _HANDOVER_SHARE * cost_ns
    takes_over[1:] = is_adjacent & ((surplus_ns > margin_ns + slack_ns / 2)[:-1] | (surplus_ns < -margin_ns)[1:])
    train = np.cumsum(~takes_over) - 1

    ceiling_ns = MOST_OVER_PRICE * totals(train, cost_ns, train[-1] + 1) + slack_ns
    weights = _weights(train[span], np.minimum(extra_ns[step], ceiling_ns[train[span]]), batches.decodes[step] > 0)
    finished = np.cumsum(np.add.reduceat(tokens, span_starts))
    done = _tokens_done(train, span, weights, finished)
    pieces = _pieces(step, done, tokens, prompt)
    priced_ns = price_ns * totals(pieces.step, work(pieces.past_tokens, pieces.tokens), steps)
    most_ns = MOST_OVER_PRICE * priced_ns + slack_ns
    # A step that is far beyond even that held a pause, and then the price is the best guess of its prefill.
    step_ns = np.where(extra_ns > 2 * most_ns, priced_ns, np.minimum(extra_ns, most_ns)) * (priced_ns > 0)
    return Prefills(pieces, tokens, price_ns, step_ns)


def _span_steps(last_steps: Ints, ready_ns: Ints, closed_ns: Ints, is_stretched: Flags) -> tuple[Ints, Ints]:
    """The steps that belong to a span, in order, and the span of each."""
    step = np.arange(last_steps[-1] + 1)
    span = np.searchsorted(last_steps, step)
    could_prefill = is_stretched[step] & (ready_ns[span] < closed_ns[step])
    could_prefill[last_steps] = True
    breaks = np.cumsum(~could_prefill)
    belongs = could_prefill & (breaks == breaks[last_steps][span])
    return step[belongs], span[belongs]


def _price_ns(span_ns: Floats, least_work: Floats, most_work: Floats, is_busy: Flags) -> float:
    """The median price of a unit of work, by work. An idle replica's span also holds the request's way there."""
    is_known = most_work <= 1.25 * least_work
    choices = (is_known & is_busy, is_known)
    if (chosen := next((spans for spans in choices if spans.sum() >= _LEAST_SPANS), None)) is None:
        # Any prompt may have been cached, and those that took longest for their length were not.
        return float(np.quantile(span_ns / most_work, 0.9))
    prices = span_ns[chosen] / least_work[chosen]
    return float(np.quantile(prices, 0.5, weights=least_work[chosen], method="inverted_cdf"))


def _weights(train: Ints, extra_ns: Floats, is_seen: Flags) -> Floats:
    """Each step's claim on its train's tokens.

    A step that hands work on has used its whole token budget, so all those hold as many tokens, whatever they took.
    But steps without decodes send nothing, so one entry stands for several, and only its time says how many.
    """
    is_last = np.append(train[1:] != train[:-1], True)
    is_full = is_seen & ~is_last
    trains = train[-1] + 1
    full_ns = ratio(totals(train, extra_ns * is_full, trains), totals(train, is_full, trains))[train]
    weights = np.where(is_full, full_ns, extra_ns)
    after_full = np.flatnonzero(is_last[1:] & is_full[:-1]) + 1
    weights[after_full] = full_ns[after_full] * np.minimum(ratio(extra_ns[after_full], extra_ns[after_full - 1]), 1)
    return weights + 1  # so that a train that took no time still gets its tokens


def _tokens_done(train_of_span: Ints, span: Ints, weights: Floats, finished: Ints) -> Ints:
    """All the prefill tokens computed by the end of each of the spans' steps. `finished` counts them by span."""
    train = train_of_span[span]
    starts = np.flatnonzero(opens_group(train))
    ends = group_ends(starts, len(train))
    summed = running_total(weights)
    progress = (summed[1:] - summed[starts][train]) / (summed[ends + 1] - summed[starts])[train]
    after = finished[span[ends]]
    before = np.append(0, after[:-1])
    done = (before[train] + progress * (after - before)[train]).round().astype(np.int64)
    # A prefill is over at its first token, and not before.
    ends_span = np.append(span[1:] != span[:-1], True)
    bounds = np.concatenate([[0], finished, finished[-1:] + 1])
    return np.maximum.accumulate(np.clip(done, bounds[span + ends_span], bounds[span + ends_span + 1] - 1))


def _pieces(step: Ints, done: Ints, tokens: Ints, prompt: Ints) -> PrefillChunks:
    """Cut the line of all prefill tokens wherever a step or a prefill ends."""
    stay_ends = np.cumsum(tokens)
    ends = distinct(done[done > 0], stay_ends)
    sizes = np.diff(ends, prepend=0)
    stay = np.searchsorted(stay_ends, ends)
    return PrefillChunks(
        step[np.searchsorted(done, ends)], stay, prompt[stay] - (stay_ends[stay] - ends) - sizes, sizes
    )
