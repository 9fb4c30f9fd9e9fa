"""What a recorded body becomes on its way out."""

import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.replayer.traces import ENDPOINTS, bodies_for, requests_for, rows_of, with_text
from tracekit.content.render import TraceMessage
from tracekit.content.reshape.copies import scale
from tracekit.replayer.plan import RequestSettings, Row
from tracekit.replayer.worker.requests import RequestBuilder
from tracekit.trace.read import read_trace
from tracekit.wire.profiles import PROFILES

HI = {"role": "user", "content": "hi"}
FUNCTION = {"type": "function", "name": "f", "parameters": {}}
VLLM = PROFILES["vllm"]


@given(
    st.sampled_from(["chat", "messages"]),
    st.integers(1, 8000),
    st.none() | st.integers(0, 9000),
    st.fixed_dictionaries({}, optional={"max_tokens": st.integers(1, 9000), "min_tokens": st.integers(1, 9000)}),
    st.sampled_from([None, json.dumps([FUNCTION])]),
    st.sampled_from(["recorded", "forced", "natural"]),
)
def test_a_limit_fits_the_context_and_is_never_under_min_tokens(api, prompt, reply, options, tools, mode):
    row = Row(0, api=api, input_tokens=prompt, output_tokens=reply, tools=tools, options=json.dumps(options))
    row.added = (TraceMessage("user", json.dumps(HI)),)
    settings = RequestSettings(VLLM, {"": "m"}, context_tokens={"m": 8192}, output_length=mode)
    (body,) = bodies_for([row], settings)
    if limit := body.get("max_tokens"):
        assert body.get("min_tokens", 0) <= limit <= 8192 - prompt - 8  # 8 for the salt
    else:
        assert api == "chat"


def test_a_list_of_prompts_shares_the_recorded_output_and_each_is_salted():
    trace = with_text({"prompt": ["a", "b"], "n": 2}, api="completions", output_tokens=40)
    (body,) = bodies_for(rows_of(trace), RequestSettings(salt="s"))
    assert (body["max_tokens"], [len(prompt.split()) for prompt in body["prompt"]]) == (10, [5, 5])


@pytest.mark.parametrize(("mode", "limit", "least"), [("recorded", 356, None), ("forced", 50, 50)])
def test_a_reply_with_tools_is_forced_only_when_asked_and_by_min_tokens_where_it_must_be(mode, limit, least):
    body = {"messages": [HI], "max_tokens": 999, "tools": [{"name": "f", "input_schema": {}}]}
    rows = rows_of(with_text(body, api="messages", output_tokens=50))
    (sent,) = bodies_for(rows, RequestSettings(VLLM, output_length=mode))
    assert (sent["max_tokens"], sent.get("min_tokens")) == (limit, least)


@pytest.mark.parametrize("hosted_tools", [False, True])
def test_a_stored_conversation_is_never_written_to_and_hosted_tools_run_only_when_asked(hosted_tools):
    mcp = {"type": "mcp", "server_url": "http://127.0.0.1:9", "authorization": "a-token"}
    offer = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION, {"type": "web_search"}]}
    body = {"input": [offer, HI], "tools": [FUNCTION, mcp], "conversation": "conv_1", "store": True}
    builder = RequestBuilder(settings := RequestSettings(hosted_tools=hosted_tools), ENDPOINTS)
    (request,) = requests_for(rows_of(with_text(body, api="responses")), settings, builder)
    found = [word for word in (b"conv_1", b"a-token", b'"store":true', b"mcp", b"web_search") if word in request.body]
    assert found == [b"mcp", b"web_search"] * hosted_tools
    assert len(builder.left_out) == (2 if hosted_tools else 4)


def test_generated_prompts_are_not_kept_in_an_account_that_stores_by_default():
    trace = pl.DataFrame({"arrival_ns": 0, "api": "responses", "input_tokens": 9, "output_tokens": 9})
    assert bodies_for(rows_of(trace), RequestSettings(PROFILES["openai"]))[0]["store"] is False


def test_copies_and_laps_get_their_own_cache_keys_but_one_that_many_sessions_share_stays():
    keys = ["one", "two", "app", "app"]
    bodies = [{"messages": [HI | {"content": f"q{at}"}], "prompt_cache_key": key} for at, key in enumerate(keys)]
    scaled = scale(read_trace(with_text(*bodies)), 3)
    first, second = (
        [body["prompt_cache_key"] for body in bodies_for(rows_of(scaled, lap), RequestSettings())] for lap in (0, 1)
    )
    assert (len(set(first)), first.count("app"), len(set(second)), set(first) & set(second)) == (7, 6, 7, set())


def test_only_feature_headers_are_taken_from_a_trace():
    stored = {"anthropic-beta": "context-1m", "openai-beta": "a\r\nX-Extra: 1", "authorization": "Bearer theirs"}
    trace = with_text({"messages": [HI]}, api="messages", headers=pl.lit(json.dumps(stored)))
    (request,) = requests_for(rows_of(trace), RequestSettings())
    assert b"Anthropic-Beta: context-1m\r\n" in request.head
    assert (b"X-Extra" in request.head, b"theirs" in request.head) == (False, False)
