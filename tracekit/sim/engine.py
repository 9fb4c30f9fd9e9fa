"""A continuous-batching engine with a prefix cache. It has no I/O and no clock: each step says how long it takes."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, fields

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.units import SECOND

BLOCK_TOKENS = 16
_BATCH_THAT_DOUBLES_A_STEP = 128


@dataclass(frozen=True)
class Hardware:
    """The defaults are about those of an 8B model on one large GPU."""

    cache_tokens: int = 1_000_000
    context_tokens: int = 262_144
    batch_size: int = 256
    prefill_chunk: int = 2048  # prompt tokens in one step
    prefill_speed: float = 30_000  # tokens/s
    decode_speed: float = 125  # tokens/s of a request that runs alone

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), BLOCK_TOKENS if field.name.endswith("_tokens") else 1
            if not isinstance(value, int | field.type) or not least <= value <= 1e12:
                raise InputError(
                    f"--{field.name.replace('_', '-')}: give a number from {least} to 1e12, not {value!r}."
                )

    @property
    def longest_sequence(self) -> int:
        return min(self.context_tokens, self.cache_tokens // BLOCK_TOKENS * BLOCK_TOKENS, MAX_TOKENS)


@dataclass(eq=False, slots=True)
class Job:
    """One request. `blocks` has a key for each whole block of its prompt and reply, which stands for all before it."""

    prompt_tokens: int
    output_tokens: int
    blocks: Sequence[int] = ()
    cached_tokens: int = 0
    prefilled: int = 0
    generated: int = 0
    shared: int = 0  # how many of its first blocks are in the cache, where other jobs can find them

    @property
    def size(self) -> int:
        """The blocks that it needs by its last token."""
        return -(-(self.prompt_tokens + self.output_tokens) // BLOCK_TOKENS)


class PrefixCache:
    """Running jobs hold their blocks. What room is left keeps the blocks that were let go most recently."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._reserved = 0  # for tokens that running jobs have yet to compute

    @property
    def in_use(self) -> int:
        return len(self._holders) + self._reserved

    def admit(self, job: Job) -> bool:
        """Give the job its cached prefix and room for the rest, if there is room."""
        hits = running_hits = 0
        for key in job.blocks[: (job.prompt_tokens - 1) // BLOCK_TOKENS]:  # the last token is always computed
            if key in self._holders:
                running_hits += 1
            elif key not in self._idle:
                break
            hits += 1
        if self.in_use + job.size - running_hits > self.capacity:
            return False
        self._reserved += job.size
        job.cached_tokens = job.prefilled = hits * BLOCK_TOKENS
        self.share(job)
        while self.in_use + len(self._idle) > self.capacity:
            self._idle.popitem(last=False)
        return True

    def share(self, job: Job) -> None:
        """Let other jobs find what this one has computed so far."""
        computed = job.blocks[job.shared : (job.prefilled + job.generated) // BLOCK_TOKENS]
        for key in computed:
            self._idle.pop(key, None)
            self._holders[key] = self._holders.get(key, 0) + 1
        job.shared += len(computed)
        self._reserved -= len(computed)

    def release(self, job: Job) -> None:
        self.share(job)
        self._reserved -= job.size - job.shared
        for key in reversed(job.blocks[: job.shared]):  # a tail is useless without its head, so it goes first
            if others := self._holders.pop(key) - 1:
                self._holders[key] = others
            else:
                self._idle[key] = None


class Engine:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.cache = PrefixCache(hardware.cache_tokens // BLOCK_TOKENS)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, job: Job) -> None:
        """The job has at least one token in and out, and at most `longest_sequence` in all."""
        self.waiting.append(job)

    def abort(self, job: Job) -> None:
        if job in self.running:
            self.running.remove(job)
            self.cache.release(job)
        elif job.generated < job.output_tokens:
            self.waiting.remove(job)

    def step(self) -> tuple[int, list[Job]]:
        """Run one forward pass. Gives its length in ns, and the jobs that have one more token at its end."""
        hardware = self.hardware
        budget = hardware.prefill_chunk
        for job in self.running:
            if job.prefilled < job.prompt_tokens:
                budget -= self._prefill(job, budget)
        while budget and self.waiting and len(self.running) < hardware.batch_size and self.cache.admit(self.waiting[0]):
            job = self.waiting.popleft()
            self.running.append(job)
            self.prompt_tokens += job.prompt_tokens
            self.cached_tokens += job.cached_tokens
            budget -= self._prefill(job, budget)
        seconds = (1 + (len(self.running) - 1) / _BATCH_THAT_DOUBLES_A_STEP) / hardware.decode_speed
        seconds += (hardware.prefill_chunk - budget) / hardware.prefill_speed
        decoded = [job for job in self.running if job.prefilled == job.prompt_tokens]
        self.generated_tokens += len(decoded)
        for job in decoded:
            job.generated += 1
            if job.generated == job.output_tokens:
                self.running.remove(job)
                self.cache.release(job)
        return round(seconds * SECOND), decoded

    def _prefill(self, job: Job, budget: int) -> int:
        tokens = min(job.prompt_tokens - job.prefilled, budget)
        job.prefilled += tokens
        self.cache.share(job)
        return tokens
