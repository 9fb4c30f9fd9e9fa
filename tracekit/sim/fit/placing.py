"""Works out which steps computed which part of each prompt, if the engine follows a given policy.

Chunks show only the step that ended a prefill. An engine takes prompts in order and fills each step's token budget, so
the rest follows. With a budget of 100 and 10 requests decoding, a prompt of 250 tokens whose first token came in step
7 had 90 tokens in step 5, 90 in step 6 and 70 in step 7. A step that gives nobody a token is hidden: it shows only as a
longer wait for the next one. That wait, with the steps in it, is an interval.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.analysis.steps.arrays import Flags, Floats, Ints
from tracekit.common.units import MS
from tracekit.sim.fit.observed import ObservedEngine
from tracekit.sim.spec import attention_pairs


@dataclass(frozen=True)
class Policy:
    prefill_first: bool
    step_tokens: int
    block_tokens: int
    prefix_cache: bool = True
    admit_lag_steps: int = 0
    delay_ms: float = 0.0
    delay_ms_per_1k_tokens: float = 0.0


@dataclass(frozen=True)
class Placed:
    # For each step; the visible ones come first, and each of them is in the interval of its own number.
    interval: Ints
    decodes: Ints
    context: Ints
    prompts: Ints
    prefill: Ints
    attention: Ints
    # For each interval.
    duration_ms: Floats
    woken_by_tokens: Ints  # the prompt that ended an idle time, from whose sending the duration then counts; or 0
    is_known: Flags  # false where a preempted request came back, with an unknown amount to compute
    # For each stay.
    first_interval: Ints
    earliest_interval: Ints  # the first that could have taken it
    overfull: int  # prompts that ended sooner than the budget allows


def cached_tokens(observed: ObservedEngine, policy: Policy) -> Ints:
    """For each stay: the server's count, or else what the trace allows."""
    if observed.requests["cached"].count():
        return observed.column("cached")
    return observed.column("ideal") // policy.block_tokens * policy.block_tokens * policy.prefix_cache


def place(observed: ObservedEngine, policy: Policy) -> Placed:
    batches, stays = observed.batches, observed.batches.stays
    prompt_tokens = observed.column("input_tokens")
    delay_ns = (policy.delay_ms + policy.delay_ms_per_1k_tokens * prompt_tokens / 1e3) * MS
    # Interval k begins where k - 1 ends, unless the engine was idle.
    under_way = np.searchsorted(batches.end_ns, stays.ready_ns + delay_ns, "right")
    is_busy = np.append(batches.running > 0, False)[under_way]
    earliest = np.minimum(under_way + is_busy * (1 + policy.admit_lag_steps), stays.first_step)

    steps = _Steps(batches.decodes, policy)
    woken_by_tokens = np.zeros(len(batches.end_ns), np.int64)
    starts_ns = np.r_[stays.ready_ns.min(), batches.end_ns[:-1]]
    first_interval = stays.first_step.copy()
    columns = (stays.first_step, earliest, stays.ready_ns, prompt_tokens, cached_tokens(observed, policy))
    for stay in np.flatnonzero(~observed.is_return).tolist():
        last, first, sent_ns, prompt, cached = (column.item(stay) for column in columns)
        if last > steps.last and not batches.running[last] and sent_ns + delay_ns[stay] >= starts_ns[last]:
            starts_ns[last], woken_by_tokens[last] = sent_ns, max(prompt, 1)
        if last > steps.last and not batches.running[first] and first < last:
            first += 1  # it came while another prompt's hidden steps ran
        first_interval[stay] = steps.add_prompt(cached, max(prompt, 1), first, last)

    is_known = observed.is_whole & (batches.end_ns > starts_ns)
    is_known[stays.first_step[observed.is_return]] = False
    hidden = np.array(steps.hidden, np.int64).reshape(-1, 4)
    return Placed(
        interval=np.r_[np.arange(len(starts_ns)), hidden[:, 0]],
        decodes=np.r_[batches.decodes, np.zeros(len(hidden), np.int64)],
        context=np.r_[batches.context_tokens + steps.context, hidden[:, 1]],
        prompts=np.r_[steps.prompts, np.ones(len(hidden), np.int64)],
        prefill=np.r_[steps.prefill, hidden[:, 2]],
        attention=np.r_[steps.attention, hidden[:, 3]],
        duration_ms=(batches.end_ns - starts_ns) / MS,
        woken_by_tokens=woken_by_tokens,
        is_known=is_known,
        first_interval=first_interval,
        earliest_interval=earliest,
        overfull=steps.overfull,
    )


class _Steps:
    """The prefill work of each step, as prompts are added in the order in which they ended."""

    def __init__(self, decodes: Ints, policy: Policy) -> None:
        self._decodes, self._policy = decodes, policy
        self.context, self.prompts, self.prefill, self.attention = np.zeros((4, len(decodes)), np.int64)
        self.hidden: list[tuple[int, int, int, int]] = []  # interval, context, prefill and attention
        self.last = -1  # the step that ended the prompt before
        self.overfull = 0

    def add_prompt(self, computed: int, tokens: int, earliest: int, last: int) -> int:
        """Gives the interval in which its prefill began."""
        first = self._first_step(tokens - computed, earliest, last)
        for step in range(first, last):
            computed += self._add(step, computed, min(self._room(step), tokens - computed - 1))
        budget = self._policy.step_tokens
        if last > self.last and not self._decodes[last]:
            while tokens - computed > budget:
                self.hidden.append((last, computed, budget, attention_pairs(computed, budget)))
                computed += budget
        self.overfull += tokens - computed > self._room(last)
        self._add(last, computed, tokens - computed)
        self.last = last
        return first

    def _first_step(self, tokens: int, earliest: int, last: int) -> int:
        before = self.last
        if last == before:
            return last
        if self._policy.prefill_first:
            return before if earliest <= before == last - 1 and tokens > self._room(before) else last
        if not self._decodes[last]:  # any number of steps can be hidden before its last
            return max(earliest, before)
        room = max(self._room(last), 1)
        alone = last + 1 - -(-tokens // room)
        if before < 0 or tokens <= self._room(before):
            return max(alone, before + 1)
        ends_if_begun_before = before + -(-(tokens - self._room(before)) // room)
        return before if alone <= before or (earliest <= before and ends_if_begun_before == last) else alone

    def _room(self, step: int) -> int:
        return max(self._policy.step_tokens - int(self._decodes.item(step)) - int(self.prefill.item(step)), 0)

    def _add(self, step: int, computed: int, tokens: int) -> int:
        if tokens:
            self.context[step] += computed
            self.prompts[step] += 1
            self.prefill[step] += tokens
            self.attention[step] += attention_pairs(computed, tokens)
        return tokens
