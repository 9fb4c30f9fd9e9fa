import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracekit.wire.apis import APIS, api_like, stand_ins
from tracekit.wire.convert import CannotCarryError, Conversion
from tracekit.wire.profiles import PROFILES

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
PNG = "data:image/png;base64,AAAA"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


# One request, as each API says it.
SAME = {
    "chat": {
        "model": "m", "stream": True, "max_tokens": 99, "temperature": 0, "reasoning_effort": "low",
        "tool_choice": {"type": "function", "function": {"name": "weather"}}, "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}},
        "tools": [{"type": "function", "function": {"name": "weather", "description": "d", "parameters": SCHEMA}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [text("Where?"), {"type": "image_url", "image_url": {"url": PNG}}]},
            {"role": "assistant", "content": "Looking.", "reasoning_content": "hm",
             "tool_calls": [chat_call("a", "weather", '{"city":"Oslo"}'), chat_call("b", "weather", "{}")]},
            {"role": "tool", "tool_call_id": "a", "content": "rain"},
            {"role": "tool", "tool_call_id": "b", "content": "sun"},
            {"role": "user", "content": "And now?"},
        ],
    },
    "responses": {
        "model": "m", "stream": True, "max_output_tokens": 99, "temperature": 0, "reasoning": {"effort": "low"},
        "tool_choice": {"type": "function", "name": "weather"}, "parallel_tool_calls": False,
        "text": {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA}},
        "tools": [{"type": "function", "name": "weather", "description": "d", "parameters": SCHEMA}],
        "instructions": "Be brief.",
        "input": [
            {"role": "user",
             "content": [text("Where?", "input_text"), {"type": "input_image", "image_url": PNG, "detail": "auto"}]},
            {"type": "reasoning", "id": "rs_0", "summary": [], "content": [text("hm", "reasoning_text")]},
            {"type": "message", "role": "assistant", "content": [text("Looking.", "output_text")]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city":"Oslo"}'},
            {"type": "function_call", "call_id": "b", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "rain"},
            {"type": "function_call_output", "call_id": "b", "output": "sun"},
            {"role": "user", "content": "And now?"},
        ],
    },
    "messages": {
        "model": "m", "stream": True, "max_tokens": 99, "temperature": 0,
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "low"},
        "tools": [{"name": "weather", "description": "d", "input_schema": SCHEMA}],
        "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [
                text("Where?"),
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "hm", "signature": ""}, text("Looking."),
                {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
                {"type": "tool_use", "id": "b", "name": "weather", "input": {}}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("rain")]},
                {"type": "tool_result", "tool_use_id": "b", "content": [text("sun")]},
                text("And now?") | {"cache_control": {"type": "ephemeral"}}]},
        ],
    },
}  # fmt: skip


def converted(source, target, body, server="vllm"):
    conversion = Conversion(APIS[source], APIS[target], PROFILES[server])
    return conversion.body(body), conversion.lost


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(SAME, 2)))
def test_tools_results_images_reasoning_and_settings_all_move(source, target):
    before = json.dumps(SAME[source])
    assert converted(source, target, SAME[source]) == (SAME[target], set())
    assert json.dumps(SAME[source]) == before


@pytest.mark.parametrize("api", SAME)
def test_a_body_is_known_by_its_look(api):
    assert api_like({name: value for name, value in SAME[api].items() if name != "system"}).name == api


def test_codex_s_own_shapes_become_a_chat_that_a_strict_template_takes():
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}}
    agents = {"type": "namespace", "name": "agents", "tools": [{"type": "function", "name": "spawn"}]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [patch, agents, {"type": "web_search"}]},
        *({"role": role, "content": role[0]} for role in ("developer", "system", "user", "user")),
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "*** Begin"},
        {"type": "function_call", "call_id": "b", "namespace": "agents", "name": "spawn", "arguments": '{"cut'},
        {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": PNG}]},
        {"type": "function_call_output", "call_id": "b", "output": "ok"},
        {"role": "assistant", "content": "Done."},
        {"role": "developer", "content": "Late."},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "A task."}]},
    ]
    body, lost = converted("responses", "chat", {"input": items, "store": False, "truncation": "auto"})
    calls = [chat_call("a", "patch", '{"input":"*** Begin"}'), chat_call("b", "agents__spawn", r'{"input":"{\"cut"}')]
    assert body["messages"] == [
        {"role": "system", "content": "d\ns"},
        {"role": "user", "content": "u\nu"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "tool", "tool_call_id": "b", "content": "ok"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PNG}}]},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Late.\nA task."},
    ]
    assert [tool["function"]["name"] for tool in body["tools"]] == ["patch", "agents__spawn"]
    assert "start: /.+/" in body["tools"][0]["function"]["description"]
    assert lost == {
        *("web_search tools", "encrypted reasoning", "the field truncation", "the enforcing of custom tools' grammars")
    }


def test_claude_code_s_billing_block_is_left_out_as_the_server_would():
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")]
    recorded = {"system": system, "messages": [{"role": "user", "content": "Hi"}], "thinking": {"type": "adaptive"}}
    body, lost = converted("messages", "chat", recorded)
    assert (body["messages"][0], lost) == ({"role": "system", "content": "Be brief."}, {"the field thinking"})


def test_reasoning_is_not_sent_to_a_provider_that_wants_it_signed():
    body, lost = converted("chat", "messages", SAME["chat"], server="anthropic")
    assert "thinking" not in json.dumps(body) and lost == {"past reasoning"}


def test_a_tool_choice_goes_with_the_tools_that_it_names():
    body, _ = converted("responses", "chat", {"input": "Hi", "tools": [{"type": "web_search"}], "tool_choice": "auto"})
    assert body == {"stream": False, "messages": [{"role": "user", "content": "Hi"}]}


def test_a_bare_prompt_gets_all_the_text_and_names_the_rest():
    body, lost = converted("chat", "generate", SAME["chat"])
    assert body["sampling_params"] == {"temperature": 0, "max_new_tokens": 99}
    assert all(words in body["text"] for words in ("properties", "Be brief.", "Oslo", "rain", "And now?"))
    assert lost > {"image content", "structured output", "tool calling (the tools go as text)"}
    assert converted("generate", "chat", body)[0]["messages"] == [{"role": "user", "content": body["text"]}]
    with pytest.raises(CannotCarryError, match="token ids"):
        converted("completions", "chat", {"prompt": [1, 2]})


def test_chat_stands_in_first_and_a_conversation_never_becomes_a_bare_prompt():
    assert [api.name for api in stand_ins(APIS["responses"])] == ["chat", "messages"]
    assert stand_ins(APIS["generate"])[0].name == "completions"


ITEMS = [*SAME["responses"]["input"][1:], {"role": "developer", "content": "Note."}]


@given(st.lists(st.sampled_from(ITEMS), min_size=1, max_size=8), st.sampled_from(["chat", "messages"]))
def test_a_later_message_changes_no_earlier_turn_and_no_branch(items, target):
    conversion = Conversion(APIS["responses"], APIS[target], PROFILES["vllm"])
    states = list(itertools.accumulate(items[1:], conversion.extend, initial=conversion.extend(None, items[0])))
    for at, state in reversed(list(enumerate(states))):
        stepwise = json.loads(APIS[target].join(*conversion.request(state, None, {})))
        assert stepwise == converted("responses", target, {"input": items[: at + 1]})[0]
        roles = [message["role"] for message in stepwise["messages"]]
        assert "system" not in roles[1:]
        assert all(one != other or one == "tool" for one, other in itertools.pairwise(roles))


KEYS = """role content type text tool_calls function custom name arguments input output source tools image_url
    tool_choice format reasoning thinking summary call_id data url namespace response_format sampling_params"""
WORDS = """user assistant system tool tool_use tool_result image thinking function_call function_call_output reasoning
    additional_tools namespace custom function image_url file shell message"""
ODD = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(WORDS.split()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
)
ODD_OBJECT = st.dictionaries(st.sampled_from(KEYS.split()), ODD, max_size=4)


@given(ODD_OBJECT | ODD, ODD, ODD_OBJECT)
def test_no_shape_of_a_request_breaks_reading_editing_or_converting(message, tools, options):
    for source in (APIS[name] for name in SAME):
        for edited in (
            source.with_mark(message, "w "),
            source.with_reply(message, "a", "b"),
            source.with_signed(message),
        ):
            source.read(edited)
        source.marked_tools(tools, "w ")
        body = options | {source.messages_field: [message], "tools": tools}
        for target in stand_ins(source):
            assert target.is_call(Conversion(source, target).body(body))
