"""What describes an engine: how long its steps take, and its limits."""

from bisect import bisect_left
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated

import msgspec
from msgspec.structs import replace

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.units import MS

BLOCK_TOKENS = 16
LONG_PREFILL_TOKENS = 512  # from here on a GPU is bound by its arithmetic, which can hide reading the context
LARGEST = 10**12
_BATCH_THAT_DOUBLES_A_STEP = 128
_SHORTEST_STEP_NS = 1000.0  # time must move, whatever a file says

Count = Annotated[int, msgspec.Meta(ge=1, le=LARGEST)]
Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e7)]


def attention_pairs(computed: int, chunk: int) -> int:
    """Each token of a prompt's chunk attends to those before it, and to itself."""
    return chunk * computed + chunk * (chunk + 1) // 2


class StepCost(msgspec.Struct, frozen=True, kw_only=True, dict=True, forbid_unknown_fields=True):
    """A step's time in ms is `by_tokens` at its decodes and prompt tokens together, plus each of the other terms."""

    by_tokens: Annotated[dict[Count, Milliseconds], msgspec.Meta(min_length=2)]  # straight between and beyond these
    per_decode: Annotated[float, msgspec.Meta(ge=-1e7, le=1e7)] = 0.0
    with_prefill: Milliseconds = 0.0  # once, in a step that has any prompt tokens
    per_prompt: Milliseconds = 0.0  # for each prompt that has a chunk in the step
    per_decode_beside_prefill: Milliseconds = 0.0
    per_1k_context: Milliseconds = 0.0  # in a step that only decodes
    per_1k_context_short_prefill: Milliseconds = 0.0
    per_1k_context_long_prefill: Milliseconds = 0.0
    per_1m_attention: Milliseconds = 0.0  # pairs of a prompt token and a token before it

    def step_ns(self, decodes: int, context: int, prompts: int = 0, prefill: int = 0, attention: int = 0) -> float:
        """`context` is the tokens that the step's requests already have in the KV cache."""
        ms = self._curve(decodes + prefill) + self.per_decode * decodes
        if prefill:
            long = min(prefill / LONG_PREFILL_TOKENS, 1)
            per_1k_context = self.per_1k_context_short_prefill * (1 - long) + self.per_1k_context_long_prefill * long
            ms += self.with_prefill + self.per_prompt * prompts + self.per_decode_beside_prefill * decodes
            ms += per_1k_context * context / 1e3 + self.per_1m_attention * attention / 1e6
        else:
            ms += self.per_1k_context * context / 1e3
        return max(ms * MS, _SHORTEST_STEP_NS)

    def growth_ns(self, decodes: int) -> float:
        """How much longer each step that only decodes is than the one before, as the context grows."""
        return self.per_1k_context * decodes / 1e3 * MS

    @cached_property
    def _points(self) -> tuple[list[int], list[float]]:
        tokens = sorted(self.by_tokens)
        return tokens, [self.by_tokens[each] for each in tokens]

    def _curve(self, tokens: int) -> float:
        xs, ys = self._points
        right = bisect_left(xs, tokens, 1, len(xs) - 1)
        left = right - 1
        return ys[left] + (ys[right] - ys[left]) * (tokens - xs[left]) / (xs[right] - xs[left])


class EngineSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A limit that is null is not known, and is taken to be out of reach."""

    step_ms: StepCost
    step_tokens: Count = 2048  # the token budget of a step
    decodes_use_budget: bool = True
    batch_size: Count | None = None
    cache_tokens: Count | None = None
    block_tokens: Count = BLOCK_TOKENS
    context_tokens: Count | None = None
    prefix_cache: bool = True
    prefill_first: bool = False  # as SGLang does; vLLM mixes prefills with decodes
    admit_lag_steps: Annotated[int, msgspec.Meta(ge=0, le=8)] = 0  # steps that are planned while an earlier one runs
    delay_ms: Milliseconds = 0.0  # outside the engine: the network, the API server and the tokenizer
    delay_ms_per_1k_tokens: Milliseconds = 0.0

    @property
    def longest_sequence(self) -> int:
        whole_blocks = (self.cache_tokens or LARGEST) // self.block_tokens * self.block_tokens
        return min(self.context_tokens or LARGEST, whole_blocks, MAX_TOKENS)

    def delay_ns(self, prompt_tokens: int) -> int:
        return round((self.delay_ms + self.delay_ms_per_1k_tokens * prompt_tokens / 1e3) * MS)

    def scaled(self, step_factor: float, kv_factor: float = 1) -> "EngineSpec":
        cost = self.step_ms
        terms = {name: getattr(cost, name) * step_factor for name in cost.__struct_fields__ if name != "by_tokens"}
        curve = {tokens: ms * step_factor for tokens, ms in cost.by_tokens.items()}
        cache_tokens = self.cache_tokens and max(round(self.cache_tokens * kv_factor), self.block_tokens)
        return replace(self, step_ms=replace(cost, by_tokens=curve, **terms), cache_tokens=cache_tokens)


@dataclass(frozen=True)
class Hardware:
    """The options of `serve`. The defaults are about those of an 8B model on one large GPU."""

    cache_tokens: int = 1_000_000
    context_tokens: int = 262_144
    batch_size: int = 256
    prefill_chunk: int = 2048  # prompt tokens in one step
    prefill_speed: float = 30_000  # tokens/s
    decode_speed: float = 125  # tokens/s of a request that runs alone
    context_speed: float = LARGEST  # tokens/s at which a step reads its requests' context
    prefill_first: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), BLOCK_TOKENS if field.name.endswith("_tokens") else 1
            if field.type is not bool and not (isinstance(value, int | field.type) and least <= value <= LARGEST):
                raise InputError(
                    f"--{field.name.replace('_', '-')}: give a number from {least} to 1e12, not {value!r}."
                )

    def spec(self) -> EngineSpec:
        alone_ms, token_ms = 1e3 / self.decode_speed, 1e3 / self.prefill_speed
        request_ms = alone_ms / _BATCH_THAT_DOUBLES_A_STEP
        context_ms = 0.0 if self.context_speed == LARGEST else 1e6 / self.context_speed
        cost = StepCost(
            by_tokens={tokens: alone_ms - request_ms + token_ms * tokens for tokens in (1, 2)},
            per_decode=request_ms
            - token_ms,  # a decode's token is on the curve, but does not cost a prompt token's time
            per_prompt=request_ms,
            per_1k_context=context_ms,
            per_1k_context_short_prefill=context_ms,
            per_1k_context_long_prefill=context_ms,
        )
        return EngineSpec(
            step_ms=cost,
            step_tokens=self.prefill_chunk,
            decodes_use_budget=False,
            batch_size=self.batch_size,
            cache_tokens=self.cache_tokens,
            context_tokens=self.context_tokens,
            prefill_first=self.prefill_first,
        )
