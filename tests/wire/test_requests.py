import json

import pytest

from tracekit.common.errors import InputError
from tracekit.common.jsonio import dumps
from tracekit.wire.apis import APIS
from tracekit.wire.effects import remove_side_effects, without_hosted_tools
from tracekit.wire.profiles import PROFILES, recognise
from tracekit.wire.urls import parse_url

HI = {"role": "user", "content": "hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", {"messages": [HI], "tools": [{"type": "function"}], "odd": {"x": "\ud83d"}}),
        ("chat", {"messages": []}),
        ("completions", {"prompt": 'say "hi"\n', "model": "m"}),
        ("completions", {"prompt": [1, 2, 3]}),
        ("generate", {"text": "hi", "sampling_params": {"temperature": 0}}),
        ("messages", {"system": [{"type": "text", "text": "s"}], "messages": [HI], "max_tokens": 5}),
        ("responses", {"instructions": "s", "input": "hi"}),
        *(("embeddings", {"input": given}) for given in ("a", ["a"], ["a", "b"], [1, 2], [[1], [2]])),
        ("rerank", {"query": "q", "documents": ["a", {"text": "b"}], "top_n": 1}),
        ("rerank", {"query": "q", "texts": ["a"]}),
        ("responses", {"input": [HI, {"type": "function_call_output", "call_id": "c", "output": "1"}]}),
    ],
)
def test_a_body_survives_being_taken_apart(api, body):
    messages, tools, options = APIS[api].split(body)
    parts = [(APIS[api].role(message), dumps(message)) for message in messages]
    assert json.loads(APIS[api].join(parts, tools and dumps(tools), options)) == body


@pytest.mark.parametrize(
    ("given", "route"),
    [
        ("host:8000", "http://host:8000/v1/chat/completions"),
        ("http://host:8000/v1/", "http://host:8000/v1/chat/completions"),
        ("https://host/gateway/team/v1", "https://host/gateway/team/v1/chat/completions"),
        ("https://host/gateway", "https://host/gateway/v1/chat/completions"),
        ("https://host/api/v3", "https://host/api/v3/chat/completions"),
        ("https://u:p@host/d/chat/completions?api-version=1", "https://host/d/chat/completions?api-version=1"),
        ("[::1]:8000", "http://[::1]:8000/v1/chat/completions"),
        ("host/team/v1/responses/compact", "http://host/team/v1/chat/completions"),
        ("host/a b", "http://host/a%20b/v1/chat/completions"),
    ],
)
def test_a_path_prefix_is_kept(given, route):
    url = parse_url(given)
    assert url.origin + url.route("/v1/chat/completions") == route


def test_routes_without_v1_stand_beside_it_and_secrets_are_not_shown():
    url = parse_url("https://u:secret@host/team/v1?key=secret")
    assert (url.route("/generate"), str(url)) == ("/team/generate?key=secret", "https://host/team/v1")


@pytest.mark.parametrize("given", ["", "ftp://host", "host:port", "http://", "a b", "host:99999"])
def test_a_bad_url_is_refused(given):
    with pytest.raises(InputError, match="--url"):
        parse_url(given)


def test_servers_are_recognised():
    found = [recognise("x.openai.azure.com"), recognise("evilapi.openai.com.example"), recognise("host", "sglang")]
    assert [profile.name for profile in found] == ["azure", "generic", "sglang"]
    assert recognise("host", "vllm-frontend-rs").name == "vllm"


def text(words, kind="text"):
    return {"type": kind, "text": words}


BILLING = text("x-anthropic-billing-header: cch=1;")
THINKING = {"type": "thinking", "thinking": "old", "signature": "s"}
RESULT = {"type": "tool_result", "tool_use_id": "c"}


@pytest.mark.parametrize(
    ("api", "content", "marked"),
    [
        ("chat", "a", "w a"),
        ("chat", [IMAGE], [text("w "), IMAGE]),
        ("responses", [{"type": "input_image"}], [text("w ", "input_text"), {"type": "input_image"}]),
        ("messages", [BILLING, text("a")], [BILLING, text("w a")]),
        ("messages", [THINKING, text("a")], [THINKING, text("w a")]),
        ("messages", [RESULT | {"content": "a"}], [RESULT | {"content": "w a"}]),
        ("messages", [BILLING], None),
    ],
)
def test_a_mark_goes_at_the_first_place_that_the_model_reads(api, content, marked):
    found = APIS[api].with_mark({"role": "user", "content": content}, "w ")
    assert (found and found["content"]) == marked


def test_a_mark_goes_into_tools_among_the_messages_and_into_results_but_not_into_calls():
    api, member = APIS["responses"], {"type": "function", "name": "f"}
    offer = {"type": "additional_tools", "tools": [{"type": "web_search"}, {"type": "namespace", "tools": [member]}]}
    assert [tool.description for tool in api.offered_tools([api.with_mark(offer, "w ")], None)] == ["w "]
    assert api.with_mark({"type": "function_call_output", "output": "a"}, "w ")["output"] == "w a"
    assert api.with_mark({"type": "function_call", "arguments": "{}"}, "w ") is None


def test_a_live_reply_replaces_text_and_reasoning_and_leaves_the_rest():
    call, cached = {"type": "tool_use", "id": "c"}, text("a") | {"cache_control": {}}
    message = {"role": "assistant", "content": [THINKING, cached, text("b"), call]}
    live = [THINKING | {"thinking": "why"}, cached | {"text": "new"}, call]
    assert APIS["messages"].with_reply(message, "new", "why")["content"] == live
    chat = {"role": "assistant", "content": "a", "reasoning_content": "old"}
    assert APIS["chat"].with_reply(chat, "new", "why") == chat | {"content": "new", "reasoning_content": "why"}
    item = {"type": "reasoning", "summary": [], "content": [text("old", "reasoning_text")]}
    assert APIS["responses"].read(APIS["responses"].with_reply(item, "new", "why")).reasoning == "why"


def test_a_recorded_signature_gives_way_to_the_live_one_or_is_left_out():
    messages, responses, live = APIS["messages"], APIS["responses"], THINKING | {"signature": "live"}
    message = {"role": "assistant", "content": [THINKING, text("a")]}
    assert messages.is_signed(message) and not messages.is_signed(messages.with_signed(message))
    assert messages.with_signed(message, [live])["content"] == [live, text("a")]
    assert responses.with_signed({"type": "reasoning", "summary": [], "encrypted_content": "x"}) is None
    refusers = {
        api.name: [name for name in ("vllm", "anthropic") if api.refuses_signed(PROFILES[name], prefix_changed=True)]
        for api in (messages, responses)
    }
    assert refusers == {"messages": ["anthropic"], "responses": ["vllm"]}


@pytest.mark.parametrize(
    ("api", "server", "options", "limited"),
    [
        ("chat", "vllm", {"max_completion_tokens": 900, "min_tokens": 500}, {"max_tokens": 10, "min_tokens": 10}),
        ("responses", "sglang", {}, {"max_output_tokens": 10}),
        ("responses", "azure", {}, {"max_output_tokens": 16}),
        (
            "messages",
            "vllm",
            {"thinking": {"budget_tokens": 31999}},
            {"thinking": {"budget_tokens": 1024}, "max_tokens": 1025},
        ),
    ],
)
def test_a_limit_is_one_that_the_server_accepts(api, server, options, limited):
    limit = APIS[api].set_length(options, 10, PROFILES[server])
    assert options == limited and limit == APIS[api].own_length(options)


def test_a_message_between_agents_goes_as_a_user_s_where_the_server_lacks_it():
    api, item = APIS["responses"], {"type": "agent_message", "content": [{"encrypted_content": "A task."}]}
    assert api.accepted_form(item, PROFILES["sglang"]) == {"role": "user", "content": "A task."}
    assert api.accepted_form(item, PROFILES["vllm"]) is item


def test_min_tokens_holds_the_length_where_nothing_else_does():
    options = {"max_tokens": 10, "stop_sequences": ["."]}
    assert not APIS["messages"].force_length(options, PROFILES["sglang"])
    assert APIS["messages"].force_length(options, PROFILES["vllm"])
    assert options == {"max_tokens": 10, "min_tokens": 10}


def test_a_list_of_prompts_is_several_choices_and_a_list_of_token_ids_is_one():
    prompts = (["a", "b"], [[1], [2], [3]], [1, 2])
    assert [APIS["completions"].choices({"prompt": prompt, "n": 2}) for prompt in prompts] == [4, 6, 2]


def test_a_replay_writes_to_no_conversation_and_runs_no_hosted_tool():
    api, own, mcp = APIS["responses"], {"type": "function", "name": "f"}, {"type": "mcp", "server_label": "s"}
    recorded = {"conversation": {"id": "c"}, "background": True, "store": True, "tool_choice": mcp}
    taken = ["conversation", "background", "store"]
    assert remove_side_effects(api, options := dict(recorded), [mcp, own], PROFILES["vllm"]) == (
        [own],
        [*taken, "mcp tools"],
    )
    assert options == {"store": False}
    assert remove_side_effects(api, dict(recorded), [mcp], PROFILES["vllm"], allow_hosted=True) == ([mcp], taken)
    offer = {"type": "additional_tools", "tools": [mcp, own]}
    assert without_hosted_tools(api, offer) == (offer | {"tools": [own]}, ["mcp tools"])


def test_a_tool_that_the_app_runs_is_no_side_effect_and_an_unknown_one_is():
    own = [{"name": "f", "input_schema": {}}, {"type": "bash_20250124", "name": "bash"}]
    hosted = [{"type": "web_fetch_20250910"}, {"type": "new_20990101"}]
    options = {"mcp_servers": [{}], "tool_choice": {"type": "auto"}}
    tools, taken = remove_side_effects(APIS["messages"], options, own + hosted, PROFILES["anthropic"])
    assert (tools, options) == (own, {"tool_choice": {"type": "auto"}})
    assert taken == ["mcp_servers", "web_fetch_20250910 tools", "new_20990101 tools"]
