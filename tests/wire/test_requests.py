import json

import pytest

from tracekit.common.errors import InputError
from tracekit.common.jsonio import dumps
from tracekit.wire.apis import APIS
from tracekit.wire.apis.base import with_prefix, with_text
from tracekit.wire.convert import CannotCarryError, carry_message, carry_options
from tracekit.wire.profiles import recognise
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


def test_editing_text_leaves_the_rest_of_a_message():
    call, marked = {"type": "tool_use", "id": "c"}, {"type": "text", "text": "a", "cache_control": {}}
    message = {"role": "assistant", "content": [marked, {"type": "text", "text": "b"}, call]}
    assert with_text(message, "new")["content"] == [marked | {"text": "new"}, call]
    assert with_prefix(message, "x ")["content"][0]["text"] == "x a"
    assert with_prefix({"content": [IMAGE]}, "x ")["content"] == [{"type": "text", "text": "x "}, IMAGE]


def test_plain_text_moves_to_another_api():
    chat, generate = APIS["chat"], APIS["generate"]
    moved = carry_options({"model": "m", "temperature": 0, "max_tokens": 9}, None, chat, generate)
    assert moved == {"stream": False, "sampling_params": {"temperature": 0, "max_new_tokens": 9}}
    assert carry_message(HI, chat, generate, is_first=True) == "hi"


@pytest.mark.parametrize(
    "message", [{"role": "tool", "content": "1"}, {"role": "user", "content": [IMAGE]}, HI | {"tool_calls": [1]}]
)
def test_anything_else_does_not(message):
    with pytest.raises(CannotCarryError):
        carry_message(message, APIS["chat"], APIS["messages"], is_first=False)
