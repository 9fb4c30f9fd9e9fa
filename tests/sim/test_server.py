import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tracekit.common.errors import InputError
from tracekit.common.jsonio import dumps
from tracekit.jobs.serve import simulated_server
from tracekit.sim.faults import KINDS, draw_faults, parse_faults
from tracekit.wire.apis import APIS, GENERATING_APIS
from tracekit.wire.body import BodyReader
from tracekit.wire.profiles import Profile

FAST = {"decode_speed": 1e6, "prefill_speed": 1e9}
EVERYTHING = Profile("all", running_usage=True, ignore_eos=tuple(APIS))


@pytest.fixture(scope="module")
def url():
    with simulated_server(**FAST) as started:
        yield started


def connect(url, timeout=30):
    return closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout))


def get(url, path):
    with connect(url) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def metrics(url):
    families = text_string_to_metric_families(get(url, "/metrics"))
    return {sample.labels.get("outcome", sample.name): sample.value for family in families for sample in family.samples}


def post(url, api, body, timeout=30):
    with connect(url, timeout) as connection:
        connection.request("POST", APIS[api].path, body if isinstance(body, bytes) else dumps(body))
        response = connection.getresponse()
        reader = BodyReader(APIS[api], response.status)
        chunks = reader.feed(response.read()) + reader.close()
    return reader, chunks


def body_of(name, texts, tokens, stream=True, **options):
    api = APIS[name]
    api.set_stream(options, stream, EVERYTHING)
    if tokens:
        api.set_length(options, tokens, EVERYTHING)
        api.force_length(options, EVERYTHING)
    roles = ["user", "assistant"] * len(texts)
    return api.join(
        [(role, dumps(api.message(role, text))) for role, text in zip(roles, texts, strict=False)], None, options
    )


def ask(url, api, *args, **options):
    reader, _ = post(url, api, body_of(api, *args, **options))
    assert reader.fault() is None
    return reader.reply


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", GENERATING_APIS)
def test_usage_is_honest_and_the_next_turn_hits_the_reply(url, api, stream):
    templated = api not in ("completions", "generate")
    salt, prompt = f"{api}{stream}", " word" * 40
    first = ask(url, api, [prompt], 300, stream, cache_salt=salt)
    text = "".join(first.text)
    assert (first.input_tokens, first.output_tokens, first.cached_tokens) == (45 if templated else 40, 300, 0)
    assert len(text.split()) == 300
    assert first.output_chunks == (300 if stream else 0)
    second = ask(url, api, [prompt, text, " more" * 10], 1, stream, cache_salt=salt)
    assert (second.input_tokens, second.cached_tokens) == (361 if templated else 350, 336)


def test_a_reply_ends_by_itself_without_ignore_eos(url):
    free, again = (ask(url, "chat", ["Hello, world"], None, max_tokens=1000) for _ in range(2))
    assert (free.finish_reason, free.input_tokens) == ("stop", 3 + 5)
    assert 16 <= free.output_tokens <= 240
    assert free.text == again.text
    short = ask(url, "chat", ["Hello, world"], None, max_completion_tokens=5)
    assert (short.finish_reason, short.output_tokens) == ("length", 5)


def test_running_usage_counts_each_chunk(url):
    _, chunks = post(url, "chat", body_of("chat", ["hi"], 3))
    assert [tokens for kind, _, tokens, *_ in chunks if kind == "text"] == [1, 1, 1]


def test_choices_count_in_the_usage(url):
    reply = ask(url, "chat", ["hi"], 3, n=2)
    assert (reply.choices, reply.output_tokens) == (2, 6)


def test_token_ids_are_a_token_each(url):
    assert post(url, "completions", {"prompt": [5, 70_000, 9]})[0].reply.input_tokens == 3


def test_previous_response_id_stands_for_the_conversation(url):
    first = ask(url, "responses", [" earlier" * 40], 30)
    second = ask(url, "responses", [" more" * 10], 1, previous_response_id=first.response_id, store=False)
    assert (second.input_tokens, second.cached_tokens) == (91, 64)
    unstored, _ = post(url, "responses", {"input": "hi", "previous_response_id": second.response_id})
    assert unstored.fault()[0] == "http_400"


def test_the_context_bounds_the_prompt_and_shortens_the_reply(url):
    context = json.loads(get(url, "/v1/models"))["data"][0]["max_model_len"]
    assert ask(url, "completions", [" word" * (context - 3)], 10).output_tokens == 3
    kind, message = post(url, "completions", {"prompt": " word" * 6_000_000})[0].fault()
    assert (kind, "6000000" in message) == ("http_400", True)


def test_an_image_of_many_megabytes_is_a_few_tokens(url):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A+/b" * 5_000_000}}
    assert post(url, "chat", {"messages": [{"role": "user", "content": [image]}]})[0].reply.input_tokens == 7


@pytest.mark.parametrize("api", GENERATING_APIS)
def test_a_bad_body_gets_400(url, api):
    field = APIS[api].messages_field
    no_tokens = body_of(api, ["hi"], 7).replace(b":7", b":0")
    for body in (b"", b"[]", b"{", b"[" * 100_000, {}, {field: 3}, {field: []}, no_tokens):
        assert post(url, api, body)[0].fault()[0] == "http_400", body


def test_the_vendors_clients_read_the_streams(url):
    import anthropic
    import openai

    asked = [{"role": "user", "content": "Hello there"}]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        with client.chat.completions.stream(model="any", messages=asked) as stream:
            text = stream.get_final_completion().choices[0].message.content
        with client.responses.stream(model="any", input=asked) as stream:
            assert stream.get_final_response().output_text == text
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        with client.messages.stream(model="any", messages=asked, max_tokens=500) as stream:
            assert stream.get_final_text() == text
        assert client.messages.create(model="any", messages=asked, max_tokens=500).model == "any"


def test_a_queue_shows_in_the_metrics_and_a_hang_up_frees_its_place():
    with simulated_server(batch_size=1, decode_speed=10) as url:
        with connect(url) as first, connect(url) as second:
            for connection, stream in ((first, True), (second, False)):
                connection.request("POST", "/v1/chat/completions", body_of("chat", ["hi"], 10_000, stream))
            eventually(lambda: metrics(url)["vllm:num_requests_waiting"] == 1)
            assert metrics(url)["vllm:num_requests_running"] == 1
        eventually(lambda: metrics(url).get("hung_up") == 2)
        after = metrics(url)
        assert after["vllm:num_requests_running"] == after["vllm:kv_cache_usage_perc"] == 0
        assert after["tracekit:requests_received_total"] == 2


def test_each_fault_is_seen_as_its_own_kind_and_counted():
    seen_as = {
        **{status: {f"http_{status}"} for status in ("429", "500", "503")},
        "error": {"error_frame"},
        "abort": {"aborted"},
        "cut": {"cut_stream", "bad_reply"},
        "empty": {"empty_reply"},
        "garbage": {"bad_reply"},
        "reset": {"reset"},
        "stall": {"silent"},
    }
    rates = dict.fromkeys(KINDS, 0.1) | {"stall": 0.02}
    faults = list(islice(draw_faults(rates, 3), 300))
    assert set(faults) == {*KINDS, None}
    with simulated_server(fault=rates, seed=3, **FAST) as url:
        for index, fault in enumerate(faults):
            api = list(APIS)[index % 5]
            try:
                seen = post(url, api, body_of(api, ["hi"], 4, index % 2 == 0), 0.1 if fault == "stall" else 30)[
                    0
                ].fault()
            except TimeoutError:
                seen = ["silent"]
            except ConnectionResetError:
                seen = ["reset"]
            assert seen[0] in seen_as[fault] if fault else seen is None, (api, fault, seen)
        counted = metrics(url)
    assert (counted["ok"], counted["cut"]) == (faults.count(None), faults.count("cut"))


@pytest.mark.parametrize("faults", [["cut"], ["cut=2"], ["cut=nan"], ["fire=0.1"], ["cut=0.6", "429=60%"]])
def test_an_odd_fault_is_refused(faults):
    with pytest.raises(InputError, match="--fault"):
        parse_faults(faults)


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


def test_the_child_ends_when_its_parent_is_killed():
    code = "from tracekit.jobs.serve import *\nwith simulated_server() as url: print(url, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        url = parent.stdout.readline().decode().strip()
        assert is_listening(url)
        parent.kill()
    eventually(lambda: not is_listening(url))


def test_the_command_serves_until_it_is_stopped(cli):
    command = [sys.executable, "-m", "tracekit", "serve", "--port", "0", "--cache-tokens", "4096"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            model = json.loads(get(url, "/v1/models"))["data"][0]
            assert (model["owned_by"], model["max_model_len"]) == ("tracekit", 4096)
            assert "--port" in cli("serve", "--port", urlsplit(url).port, status=2).stderr
            with connect(url) as connection:
                connection.request("POST", "/v1/chat/completions", body_of("chat", ["hi"], 4000))
                connection.getresponse().read(1)
                server.send_signal(signal.SIGTERM)
                assert server.wait() == 130
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()
