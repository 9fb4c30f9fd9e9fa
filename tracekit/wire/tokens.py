"""Token counts, from any provider's usage object, brought to one meaning.

`input` is the whole prompt, so it includes `cached`. `output` is all that was generated, so it includes `reasoning`.
Providers differ on both. Replies, recordings and imports all get their counts from here.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tracekit.wire.values import count

# Each count's names in snake case. The first that is present wins. A dot stands for a nested object.
_NAMES = {
    "input": "prompt_tokens input_tokens prompt_token_count prompt_eval_count input_token_count input"
    " tokens.input_tokens billed_units.input_tokens",
    "output": "completion_tokens output_tokens candidates_token_count eval_count output_token_count output"
    " tokens.output_tokens billed_units.output_tokens",
    "total": "total_tokens total_token_count total",
    "cached": "prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens input_token_details.cache_read"
    " input_token_details.cache_read_tokens prompt_cache_hit_tokens cached_content_token_count cached_input_tokens"
    " cached_tokens num_cached_tokens cache_read_input_tokens cache_read_tokens input_cached_tokens input_cache_read"
    " cache_read",
    "cache_written": "cache_creation_input_tokens cache_write_input_tokens cache_write_tokens input_cache_creation"
    " cache_write",
    "reasoning": "completion_tokens_details.reasoning_tokens output_tokens_details.reasoning_tokens"
    " output_tokens_details.thinking_tokens output_token_details.reasoning output_token_details.reasoning_tokens"
    " reasoning_tokens thinking_tokens reasoning_output_tokens thoughts_token_count output_reasoning_tokens"
    " output_reasoning reasoning",
    "tool_input": "tool_use_prompt_token_count",
}
_MEANINGS = {name: (what, rank) for what, names in _NAMES.items() for rank, name in enumerate(names.split())}

# Beside one of these, the input leaves out the cache: Anthropic, Bedrock, Langfuse.
_CACHE_APART = frozenset(_NAMES["cache_written"].split()) | {
    "cache_read_input_tokens",
    "input_cached_tokens",
    "input_cache_read",
    "cache_read",
}
# Unless one of these is there too. LiteLLM and LangChain pass on Anthropic's names beside a whole count of their own.
_CACHE_WITHIN = frozenset({"prompt_tokens", "input_token_details.cache_read", "cached_input_tokens"})
# Beside one of these, the output leaves out the reasoning: Gemini, Langfuse.
_REASONING_APART = frozenset({"thoughts_token_count", "output_reasoning_tokens", "output_reasoning"})
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")


class TokenCounts(NamedTuple):
    """None is unknown."""

    input: int | None = None
    output: int | None = None
    cached: int | None = None
    reasoning: int | None = None


def read_usage(usage: object, *, has_output: bool = False) -> TokenCounts:
    """The counts in one usage object. `has_output` says that the reply is known not to be empty."""
    stated = StatedUsage()
    stated.add(usage)
    return stated.counts(has_output=has_output)


def names_of(what: str) -> list[str]:
    """The names of one count, such as `cached` or `cache_written`, for a reader of tables."""
    return _NAMES[what].split()


def leaves_out_cache(names: Iterable[str]) -> bool:
    """Whether the input count, among counts of these names, is only what the cache neither held nor took."""
    spelled = set(map(_snake_case, names))
    return not spelled.isdisjoint(_CACHE_APART) and spelled.isdisjoint(_CACHE_WITHIN)


def settled(
    input: int | None,
    output: int | None,
    cached: int | None = None,
    reasoning: int | None = None,
    total: int | None = None,
    cache_written: int | None = None,
    *,
    cache_apart: bool = False,
    reasoning_apart: bool = False,
    has_output: bool = False,
) -> TokenCounts:
    """Counts that hold the invariants: cached <= input, reasoning <= output, and input + output is the total.

    `cache_apart` and `reasoning_apart` say what the source is thought to leave out. The numbers overrule them.
    """
    cache, thought = (cached or 0) + (cache_written or 0), reasoning or 0
    if not (input or output or cache or thought):
        return TokenCounts()  # all zeros is a placeholder
    surplus = total - input - output if total and input is not None and output is not None else None
    if surplus == 0:
        cache_apart = reasoning_apart = False
    elif surplus == cache + thought:
        cache_apart = reasoning_apart = True
    elif surplus == thought:
        reasoning_apart = True
    elif surplus == cache:
        cache_apart = True

    if input is not None and (cache_apart or (cached or 0) > input):
        input += cache
    if reasoning_apart or (output is not None and thought > output and surplus != 0):
        output = (output or 0) + thought
    if total and input and total > input + (output or 0):
        if output is not None:  # Gemini's chat route counts its thinking only in the total
            reasoning = thought + total - input - output
        output = total - input
    if reasoning and output:
        reasoning = min(reasoning, output)
    return TokenCounts(input or None, None if has_output and not output else output, cached, reasoning)


class StatedUsage:
    """What a server has said of one reply. Streamed usage is cumulative, so a later count replaces an earlier one."""

    __slots__ = ("_names", "_stated")

    def __init__(self) -> None:
        self._stated: dict[str, int] = {}
        self._names: set[str] = set()

    def add(self, usage: object) -> None:
        found: dict[str, tuple[bool, int, int]] = {}
        for name, value in _counts_in(usage):
            if meaning := _MEANINGS.get(name):
                self._names.add(name)
                what, rank = meaning
                choice = (value == 0, rank, value)  # of two names for one count, a zero may be only a default
                found[what] = min(found.get(what, choice), choice)
        new = {what: value for what, (_, _, value) in found.items()}
        if not any(new.values()):
            return
        # Gateways write zeros for what they have already said. But an input of 0 is real where the cache held it all.
        was_all_cached = new.get("cached", 0) + new.get("cache_written", 0) == self._stated.get("input")
        for what, value in new.items():
            if value or what not in self._stated or (what == "input" and was_all_cached and self._is_cache_apart):
                self._stated[what] = value

    def counts(self, *, has_output: bool = False) -> TokenCounts:
        get = self._stated.get
        return settled(
            get("input", 0) + get("tool_input", 0) if "input" in self._stated else None,
            *map(get, ("output", "cached", "reasoning", "total", "cache_written")),
            cache_apart=self._is_cache_apart,
            reasoning_apart=not self._names.isdisjoint(_REASONING_APART),
            has_output=has_output,
        )

    @property
    def _is_cache_apart(self) -> bool:
        return leaves_out_cache(self._names)


def _counts_in(usage: Any) -> Iterator[tuple[str, int]]:
    for name, value in usage.items() if isinstance(usage, Mapping) else ():
        if type(value) is dict:
            for inner, number in value.items():
                if count(number) is not None:
                    yield _snake_case(f"{name}.{inner}"), number
        elif count(value) is not None:
            yield _snake_case(name), value


@lru_cache(maxsize=512)
def _snake_case(name: str) -> str:
    return _CAPITAL.sub("_", name).lower()
