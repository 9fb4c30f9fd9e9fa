"""A continuous-batching engine with a prefix cache. It has no I/O and no clock.

The caller has it `begin` its next steps, lets their time pass, and has it `finish` them. Steps that only decode come
many at once, up to the next moment at which the batch can change, so their cost does not grow with the tokens made.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush

from tracekit.content.prefix import CachedPrefix
from tracekit.sim.cache import PrefixCache, TokenRun
from tracekit.sim.spec import LARGEST, EngineSpec, attention_pairs

_MOST_RESERVED_TOKENS = 4096  # SGLang keeps room for the rest of each reply whose length is forced, up to this


@dataclass(eq=False, slots=True)
class Job:
    """One request. `prefix` covers its prompt and then its reply."""

    prompt_tokens: int
    output_tokens: int
    prefix: CachedPrefix = CachedPrefix()  # noqa: RUF009
    known_hit: int | None = None  # cached tokens, where they were observed and are not to be looked up
    cached_tokens: int = 0
    generated: int = 0  # as of when it last joined or left the decoding jobs
    computed: int = 0  # how far its prefill has come
    joined: int | None = None  # while it decodes: the engine's `decode_steps` when it began to
    first_step: int = 0  # the first of the engine's steps that may take it
    held: TokenRun | None = None  # while it runs: the end of its path in the cache

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated


@dataclass(slots=True)
class StepRun:
    """Steps in a row with one batch. Each is `growth_ns` longer than the one before."""

    count: int
    first_ns: float
    growth_ns: float
    decodes: int
    context_tokens: int
    prefill_tokens: int = 0

    def duration_ns(self, count: int) -> int:
        """Of the first so many."""
        return round(count * self.first_ns + self.growth_ns * count * (count - 1) / 2)

    def begun_by(self, elapsed_ns: int) -> int:
        """How many have begun by then: one more than the root of `duration_ns`."""
        linear = self.first_ns - self.growth_ns / 2
        ended = 2 * elapsed_ns / (linear + math.sqrt(linear * linear + 2 * self.growth_ns * elapsed_ns))
        return min(int(ended) + 1, self.count)


class Engine:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec, self.cost = spec, spec.step_ms
        self.capacity = spec.cache_tokens or LARGEST
        self.cache = PrefixCache(spec.block_tokens)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, None] = {}  # in order of admission
        self.steps: StepRun | None = None  # those under way
        self.decode_steps = 0
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0
        self._finished_steps = 0
        self._prefilling: list[Job] = []
        self._decodes = self._context = 0  # the decoding jobs, and their tokens
        self._unshared = 0  # the running jobs' room that is not in the cache's tree
        self._tokens_to_come = 0  # of the running jobs' replies
        self._long_replies: set[Job] = set()  # the running jobs that may have more to come than is reserved
        self._last_steps: list[tuple[int, int, Job]] = []  # a heap of the decode step at which each job ends
        self._order = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def tokens_in_use(self) -> int:
        return self.cache.held_tokens + self._unshared

    def add(self, job: Job, elapsed_ns: int = 0) -> None:
        """The job has a token in and out, and at most `longest_sequence` in all.

        It comes `elapsed_ns` into the steps under way, which are cut short where it can join.
        """
        job.first_step = self._finished_steps
        if steps := self.steps:
            before_it = steps.begun_by(elapsed_ns) + self.spec.admit_lag_steps
            job.first_step += before_it
            if not self.waiting:
                steps.count = min(steps.count, before_it)
        self.waiting.append(job)

    def cut_short(self, elapsed_ns: int) -> None:
        """End the steps under way with the one that is running so long after their start."""
        if self.steps:
            self.steps.count = self.steps.begun_by(elapsed_ns)

    def remember(self, prefix: CachedPrefix) -> None:
        """Have this prompt in the cache, as if it had just been served."""
        tokens = self._whole_blocks(prefix.tokens) if self.spec.prefix_cache else 0
        self.cache.release(self.cache.hold(self.cache.root, prefix, tokens), tokens)

    def abort(self, job: Job) -> None:
        if job in self.running:
            self._remove(job)
        elif job.generated < job.output_tokens:
            self.waiting.remove(job)

    def begin(self, most: int = LARGEST) -> StepRun:
        """Plan the next step, or up to `most` that are alike. The engine must be busy."""
        spec, has_preempted = self.spec, False
        while self.tokens_in_use + self._decodes > self.capacity and len(self.running) > 1:
            self._preempt(next(reversed(self.running)))
            has_preempted = True
        decodes = 0 if spec.prefill_first else self._decodes
        budget = spec.step_tokens - (decodes if spec.decodes_use_budget else 0)
        context = self._context if decodes else 0
        prompts = prefill = attention = 0
        while prefill < budget:
            if prompts == len(self._prefilling) and (has_preempted or not self._admit()):
                break
            job = self._prefilling[prompts]
            chunk = min(job.tokens - job.computed, budget - prefill)
            attention += attention_pairs(job.computed, chunk)
            context += job.computed
            job.computed += chunk
            prefill += chunk
            prompts += 1
        if prefill:
            step_ns = self.cost.step_ns(decodes, context, prompts, prefill, attention)
            self.steps = StepRun(1, step_ns, 0.0, decodes, context, prefill)
        else:
            decodes, count = self._decodes, 1 if has_preempted else min(most, self._steps_alike())
            step_ns = self.cost.step_ns(decodes, self._context)
            self.steps = StepRun(count, step_ns, self.cost.growth_ns(decodes), decodes, self._context)
        return self.steps

    def finish(self) -> tuple[list[Job], list[Job]]:
        """End the steps under way. Gives the jobs whose prefill is over, with a token, and those that are done."""
        steps, self.steps = self.steps, None
        assert steps
        self._finished_steps += steps.count
        if steps.decodes:
            tokens = steps.count * self._decodes
            self.decode_steps += steps.count
            self._context += tokens
            self._count_output(tokens)
        prefilled = []
        while self._prefilling and self._prefilling[0].computed == self._prefilling[0].tokens:
            prefilled.append(self._prefilling.pop(0))
            self._start_decoding(prefilled[-1])
        done = []
        while self._next_last_step() <= self.decode_steps:
            done.append(heappop(self._last_steps)[2])
            self._remove(done[-1])
        return prefilled, done

    def finish_step(self) -> list[Job]:
        """`finish` for a single step. Gives every job that has one more token."""
        decoded = [job for job in self.running if job.joined is not None] if self.steps and self.steps.decodes else []
        return decoded + self.finish()[0]

    def _steps_alike(self) -> int:
        """Decode steps until a job ends, the KV cache is full, or a waiting job may be taken."""
        count = self._next_last_step() - self.decode_steps
        if self._decodes > 1:
            count = min(count, (self.capacity - self.tokens_in_use) // self._decodes)
        if self.waiting and self.waiting[0].first_step > self._finished_steps:
            count = min(count, self.waiting[0].first_step - self._finished_steps)
        return count

    def _next_last_step(self) -> int:
        heap = self._last_steps
        while heap:
            last_step, _, job = heap[0]
            if job.joined is not None and job.joined + job.output_tokens - job.generated == last_step:
                return last_step
            heappop(heap)  # it was preempted or aborted
        return LARGEST

    def _admit(self) -> bool:
        """Start the first waiting job, with its cached prefix, if there is a place and room for its whole prompt."""
        if not self.waiting or len(self.running) == self.spec.batch_size:
            return False
        job, cache = self.waiting[0], self.cache
        if self.running and job.first_step > self._finished_steps:
            return False
        cache.evict(self.capacity - self.tokens_in_use)  # for the tokens that were made since the last time
        shareable = self._shareable(job, job.tokens)
        found, held_already = cache.find(job.prefix, shareable)
        needed = self._room(job) - held_already + self._reserve(job)
        if self.running and self.tokens_in_use + needed > self.capacity:
            return False
        job.computed = self._whole_blocks(min(found, job.tokens - 1))  # the last token is always computed
        if not job.generated:
            if job.known_hit is not None:
                job.computed = min(job.known_hit, job.tokens - 1)
            job.cached_tokens = job.computed
            self.prompt_tokens += job.prompt_tokens
            self.cached_tokens += job.cached_tokens
        # No other job is admitted until this prompt's last chunk is planned, so all of it can be shared at once.
        job.held = cache.hold(cache.root, job.prefix, shareable)
        self._unshared += self._room(job) - shareable
        self._tokens_to_come += job.output_tokens - job.generated
        if job.output_tokens > _MOST_RESERVED_TOKENS and self.spec.cache_tokens:
            self._long_replies.add(job)
        self.running[self.waiting.popleft()] = None
        self._prefilling.append(job)
        return True

    def _reserve(self, job: Job) -> int:
        """Room that must be left free beside the job's prompt."""
        if not self.spec.prefill_first:
            return self._decodes  # for this step's tokens
        beyond = sum([max(self._tokens_left(each) - _MOST_RESERVED_TOKENS, 0) for each in self._long_replies])
        return self._tokens_to_come - beyond + min(self._tokens_left(job), _MOST_RESERVED_TOKENS)

    def _tokens_left(self, job: Job) -> int:
        return job.output_tokens - job.generated - (0 if job.joined is None else self.decode_steps - job.joined)

    def _start_decoding(self, job: Job) -> None:
        job.generated += 1
        job.joined = self.decode_steps
        self._count_output(1)
        self._decodes += 1
        self._context += job.tokens
        heappush(self._last_steps, (job.joined + job.output_tokens - job.generated, next(self._order), job))

    def _count_output(self, tokens: int) -> None:
        self.generated_tokens += tokens
        self._unshared += tokens
        self._tokens_to_come -= tokens

    def _preempt(self, job: Job) -> None:
        """It will compute its prompt and its reply so far again, less what the cache then still has."""
        self.preemptions += 1
        self._remove(job)
        if self.spec.prefill_first:
            self.waiting.append(job)
        else:
            self.waiting.appendleft(job)

    def _remove(self, job: Job) -> None:
        assert job.held
        self.cache.evict(self.capacity - self.tokens_in_use)  # while the job's room still counts
        if job.joined is None:
            self._prefilling.remove(job)
        else:
            job.generated += self.decode_steps - job.joined
            job.joined = None
            job.computed = job.tokens
            self._decodes -= 1
            self._context -= job.tokens
        del self.running[job]
        self._unshared -= self._room(job) - job.held.end
        self._tokens_to_come -= job.output_tokens - job.generated
        self._long_replies.discard(job)
        computed = self._shareable(job, job.computed)
        self.cache.release(self.cache.hold(job.held, job.prefix, computed), computed)
        job.held = None

    def _room(self, job: Job) -> int:
        return job.tokens + self.spec.block_tokens // 2  # its last block is half empty, on average

    def _shareable(self, job: Job, tokens: int) -> int:
        return self._whole_blocks(min(tokens, job.prefix.tokens)) if self.spec.prefix_cache else 0

    def _whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self.spec.block_tokens
