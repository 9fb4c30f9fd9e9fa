import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracekit.wire.tokens import StatedUsage, read_usage, settled

# Each is a prompt of 1,000 tokens with 800 cached, and an output of 50 with 30 of reasoning.
ONE_CALL = {
    "openai chat": {
        "prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050,
        "prompt_tokens_details": {"cached_tokens": 800}, "completion_tokens_details": {"reasoning_tokens": 30},
    },
    "responses": {
        "input_tokens": 1000, "output_tokens": 50,
        "input_tokens_details": {"cached_tokens": 800}, "output_tokens_details": {"reasoning_tokens": 30},
    },
    "anthropic": {
        "input_tokens": 7, "cache_read_input_tokens": 800, "cache_creation_input_tokens": 193, "output_tokens": 50,
        "output_tokens_details": {"thinking_tokens": 30},
    },
    "litellm over anthropic": {
        "prompt_tokens": 1000, "completion_tokens": 50, "cache_read_input_tokens": 800,
        "cache_creation_input_tokens": 193, "prompt_tokens_details": {"cached_tokens": 0}, "reasoning_tokens": 30,
    },
    "reasoning beside the output": {
        "prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1050, "prompt_cache_hit_tokens": 800,
        "completion_tokens_details": {"reasoning_tokens": 30},
    },
    "the same with no total": {
        "prompt_tokens": 1000, "completion_tokens": 20, "cached_tokens": 800, "reasoning_tokens": 30,
    },
    "gemini's chat route": {
        "prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1050,
        "prompt_tokens_details": {"cached_tokens": 800},
    },
    "gemini": {
        "promptTokenCount": 1000, "cachedContentTokenCount": 800, "candidatesTokenCount": 20, "thoughtsTokenCount": 30,
    },
    "bedrock": {
        "inputTokens": 7, "cacheReadInputTokens": 800, "cacheWriteInputTokens": 193, "outputTokens": 50,
        "totalTokens": 1050, "reasoningTokens": 30,
    },
    "a gateway that leaves the cache out of prompt_tokens": {
        "prompt_tokens": 200, "completion_tokens": 50, "total_tokens": 250, "reasoning_tokens": 30,
        "prompt_tokens_details": {"cached_tokens": 800},
    },
    "langchain": {
        "input_tokens": 1000, "output_tokens": 50, "input_token_details": {"cache_read": 800, "cache_creation": 193},
        "output_token_details": {"reasoning": 30},
    },
    "langfuse": {"input": 200, "input_cached_tokens": 800, "output": 20, "output_reasoning_tokens": 30, "total": 1050},
    "codex": {"input_tokens": 1000, "cached_input_tokens": 800, "output_tokens": 50, "reasoning_output_tokens": 30},
}  # fmt: skip


@pytest.mark.parametrize("provider", ONE_CALL)
def test_every_provider_s_usage_comes_to_one_meaning(provider):
    assert read_usage(ONE_CALL[provider]) == (1000, 50, 800, 30)


def test_what_is_not_said_is_unknown():
    assert read_usage({"prompt_tokens": 9, "completion_tokens": 2}) == (9, 2, None, None)
    assert read_usage({"prompt_tokens": 9, "completion_tokens": 0}, has_output=True).output is None
    for nothing in (None, [], {"prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0}, {"input": "9"}):
        assert read_usage(nothing) == (None,) * 4


@pytest.mark.parametrize(
    ("first", "last", "counts"),
    [
        ((100, 800, 100), (0, 0, 0), (1000, 16, 800)),
        ((100, 800, 100), (100, 0, 0), (1000, 16, 800)),
        ((1000, 0, 0), (200, 800, 0), (1000, 16, 800)),
        ((1000, 0, 0), (0, 1000, 0), (1000, 16, 1000)),
    ],
)
def test_a_later_zero_erases_no_count_but_the_prompt_can_be_split_anew(first, last, counts):
    names, usage = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"), StatedUsage()
    usage.add(dict(zip(names, first, strict=True)))
    usage.add(dict(zip(names, last, strict=True), output_tokens=16))
    assert usage.counts()[:3] == counts


@given(st.lists(st.none() | st.integers(0, 12), min_size=6, max_size=6), st.booleans(), st.booleans())
def test_the_invariants_hold_for_any_numbers(numbers, cache_apart, reasoning_apart):
    counts = settled(*numbers, cache_apart=cache_apart, reasoning_apart=reasoning_apart, has_output=True)
    assert counts.output != 0 and counts.input != 0
    assert counts.input is None or (counts.cached or 0) <= counts.input
    assert counts.output is None or (counts.reasoning or 0) <= counts.output
    assert counts.input is None or counts.input + (counts.output or 0) >= (numbers[4] or 0)
    assert settled(*counts, has_output=True) == counts or counts.input is None
