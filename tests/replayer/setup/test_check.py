"""The check before the run sends recorded bodies, and finds an API that takes them."""

import polars as pl
import pytest

from tests.replayer.scripted import Scripted
from tests.replayer.traces import with_text
from tracekit.common.errors import InputError
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.setup.preflight import prepare
from tracekit.replayer.setup.survey import Survey
from tracekit.replayer.setup.target import Target
from tracekit.trace.read import Trace

HI = {"role": "user", "content": "hi"}
TOOL_TURN = [
    HI,
    {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "a.txt"},
]
AGENT = {"input": TOOL_TURN, "tools": [{"type": "function", "name": "ls", "parameters": {}}, {"type": "web_search"}]}


def prepared(trace, server, **options):
    options = ReplayOptions(url=server.url, **options)
    return prepare(options, Target(options), Survey(Trace(trace), options), lambda _: None)


def only_chat(call):
    return call.answer() if call.path == "/v1/chat/completions" else call.json({"error": "no route"}, 404)


def refusing(is_refused):
    return lambda call: call.json({"error": "not that"}, 400) if is_refused(call.body) else call.answer()


def test_a_recording_goes_to_the_api_that_the_server_has_and_the_run_says_so(replay):
    with Scripted(only_chat, probe_script=only_chat) as server:
        run = replay(with_text(AGENT, api="responses"), server.url)
        with pytest.raises(InputError, match="It has chat: give its base URL and no --api"):
            prepared(with_text(AGENT, api="responses"), server, api="responses")
    assert run.requests.select("status", "api").rows() == [("ok", "chat")]
    assert [message["role"] for message in server.calls[0].body["messages"]] == ["user", "assistant", "tool"]
    notes = {note["kind"]: note["text"] for note in run.report.to_dict()["notes"]}
    assert "went to its chat API" in notes["api"] and "web_search tools" in notes["left_out"]


def test_bodies_that_their_own_api_refuses_go_to_chat():
    with Scripted(probe_script=refusing(lambda body: "input" in body and "tools" in body)) as server:
        assert prepared(with_text(AGENT, api="responses"), server).apis == {"responses": "chat"}


def test_one_body_of_each_kind_is_sent_under_a_salt_that_is_not_the_runs():
    trace = with_text(*[{"messages": [HI], "seed": seed} for seed in range(5)], {"messages": [HI], "top_p": 1})
    with Scripted() as server:
        prepared(trace, server, salt="none")
    sent = [call for call in server.others if call.texts[0].endswith(" hi")]
    assert [("seed" in call.body, len(call.texts[0].split())) for call in sent] == [(True, 5), (False, 5)]


def test_refused_bodies_stop_the_run_unless_they_are_rare():
    script = refusing(lambda body: "odd" in body)  # which any other API would leave out
    plain, odd = {"messages": [HI]}, {"messages": [HI], "odd": 1}
    with Scripted(probe_script=script) as server:
        with pytest.raises(InputError, match="To request 1 it says: not that"):
            prepared(with_text(plain, odd), server)
        assert prepared(with_text(plain, odd), server, check=False).apis == {"chat": "chat"}
        assert prepared(with_text(*[plain] * 100, odd), server).apis == {"chat": "chat"}


def test_what_the_server_will_not_stream_goes_as_recorded():
    trace = with_text({"messages": [HI], "prompt_logprobs": 0}, {"messages": [HI]})
    with Scripted(probe_script=refusing(lambda body: body["stream"] and "prompt_logprobs" in body)) as server:
        assert prepared(trace, server).settings.unstreamed == {"chat prompt_logprobs"}


def test_the_probe_finds_a_least_limit_under_any_host_name():
    trace = pl.DataFrame({"arrival_ns": 0, "input_tokens": 50, "output_tokens": 50, "api": "responses"})
    script = refusing(lambda body: "ignore_eos" in body or body["max_output_tokens"] < 16)
    with Scripted(probe_script=script) as server:
        profile = prepared(trace, server).settings.profile
    assert (profile.least_length, profile.ignore_eos) == ({"responses": 16}, ())


@pytest.mark.parametrize("field", ["max_model_len", "context_window", "max_input_tokens"])
def test_a_model_and_its_context_are_found_however_they_are_listed(field):
    trace = pl.DataFrame({"arrival_ns": 0, "input_tokens": 50, "output_tokens": 5, "model": "a"})
    with Scripted(models=[{"id": "models/a", field: 4096}, {"id": "models/b"}]) as server:
        settings = prepared(trace, server).settings
    assert (settings.models, settings.context_tokens) == ({"a": "a"}, {"a": 4096})


def test_the_model_holds_for_a_turn_that_a_quick_server_brings_inside_the_duration():
    columns = {"arrival_ns": [0, 10**11], "parents": [[], [0]], "think_ns": 0, "model": ["small", "large"]}
    trace = pl.DataFrame(columns | {"input_tokens": 50, "output_tokens": 5})
    with Scripted() as server:
        assert prepared(trace, server, model="m", duration="5s").settings.models == {"small": "m", "large": "m"}
