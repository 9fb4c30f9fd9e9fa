import json
import random
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest

import tracekit
from tracekit.replayer.checks import schemas
from tracekit.replayer.checks.schemas import SchemaChecker
from tracekit.replayer.checks.text import has_broken_characters, is_repetition

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}}
GOOD = '{"city": "Oslo"}'

# By the prompt: the options, and the broken build's text, call, finish reason and tokens.
CASES = {
    "unknown_tool": ({}, "", ("climate", GOOD), "tool_calls", 9),
    "arguments_not_json": ({}, "", ("weather", GOOD[:-3]), "length", 30),
    "arguments_off_schema": ({}, "", ("weather", '{"city": 3}'), "tool_calls", 9),
    "output_not_json": (FORMAT, "Oslo", None, "stop", 9),
    "output_off_schema": (FORMAT, "{}", None, "stop", 9),
    "repetition": ({}, "It rains" + " and rains" * 40, None, "length", 276),
    "broken_characters": ({}, "Troms\ufffd is cold.", None, "stop", 9),
    "cut by tracekit": ({}, "", ("weather", GOOD[:-3]), "length", 276),  # twice the recorded 10, and 256
    "fine": ({}, "", ("weather", GOOD), "tool_calls", 9),
}


def message(text, call):
    function = {"name": call[0], "arguments": call[1]} if call else None
    calls = {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": function}]} if call else {}
    return {"role": "assistant", "content": text} | calls


def good_reply(case):
    return (GOOD, None, "stop", 9) if CASES[case][0] else CASES["fine"][1:]


@contextmanager
def build(is_broken):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"])).decode()
            case = next((case for case in CASES if f"<{case}>" in body), None)
            text, call, finish, tokens = (
                ("Hi", None, "stop", 1) if not case else CASES[case][1:] if is_broken else good_reply(case)
            )
            usage = {"prompt_tokens": 20, "completion_tokens": tokens}
            if json.loads(body).get("stream"):
                deltas = [{"content": text[:3]}, {"content": text[3:]}, message("", call)]
                frames = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
                frames.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage})
                self.answer("text/event-stream", "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames))
            else:
                choice = {"index": 0, "message": message(text, call), "finish_reason": finish}
                self.answer("application/json", json.dumps({"choices": [choice], "usage": usage}))

        def answer(self, kind, text):
            self.send_response(200)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A trace, and its runs on a good build and on a broken one. Each case comes streamed and whole, twice."""
    folder = tmp_path_factory.mktemp("builds")
    rows = [
        {
            "arrival_ns": number * 5_000_000,
            "model": "m",
            "input_tokens": 20,
            "output_tokens": 10,
            "duration_ns": 10**8,
            "added": [{"role": "user", "json": json.dumps({"role": "user", "content": f"<{case}>"})}],
            "tools": None if CASES[case][0] else json.dumps(TOOLS),
            "options": json.dumps(CASES[case][0] | {"stream": number % 2 == 0}),
            "reply": json.dumps([message(*good_reply(case)[:2])]),
        }
        for number, case in enumerate([*CASES] * 4)
    ]
    pl.DataFrame(rows).write_parquet(folder / "trace.parquet")
    for name in ("good", "broken"):
        with build(name == "broken") as url:
            tracekit.replay(folder / "trace.parquet", url=url, stream="recorded", check=False, output=folder / name)
    return folder


def test_each_kind_of_broken_reply_is_caught(folder):
    requests = tracekit.load_run(folder / "broken").requests.sort("id").collect()
    assert requests["invalid_kind"].to_list() == [*list(CASES)[:7], None, None] * 4
    assert requests["valid"].to_list() == [*[False] * 7, None, True] * 4
    report = tracekit.report(folder / "broken", slo="invalid_rate<1%")
    assert (report.figures["invalid_rate"], report.exit_status) == (7 / 8, 1)
    assert "4 unknown_tool (id 0, 9, 18)" in " ".join(repr(report).split())


def test_a_good_build_has_none(folder):
    report = tracekit.report(folder / "good", slo="invalid_rate<1%")
    assert (report.figures["invalid_rate"], report.figures["replies"]["checked"], report.exit_status) == (0, 36, 0)


def test_compare_counts_a_rise_as_worse(folder):
    (result,) = tracekit.compare(folder / "good", folder / "broken", fail_if="invalid_rate>+1%").figures["comparisons"]
    assert result["figures"]["invalid_rate"]["word"] == "worse"
    assert result["verdict"] in ("worse", "mixed")
    assert (result["gates"][0]["failed"], result["gates"][0]["known"]) == (True, True)
    # Of the 5 uncut cases with tools, 3 call `weather`. Of all 7 uncut ones, 2 finish otherwise.
    assert result["agreement"] == {"finish": {"requests": 28, "share": 5 / 7}, "tool": {"requests": 20, "share": 3 / 5}}


def test_a_run_is_held_against_the_recorded_replies(folder):
    for side, share in (("good", 1), ("broken", 3 / 5)):
        (result,) = tracekit.compare(folder / "trace.parquet", folder / side).figures["comparisons"]
        assert result["agreement"]["tool"]["share"] == share
        assert tracekit.report(folder / side).figures["replies"]["agreement"] == result["agreement"]


def test_replies_that_were_held_to_a_length_are_not_judged(sim_url, tmp_path):
    trace = pl.DataFrame({"arrival_ns": [0, 1], "input_tokens": 20, "output_tokens": 20})
    assert tracekit.replay(trace, url=sim_url, output=tmp_path / "run").figures["invalid_rate"] is None


def test_a_schema_can_fetch_nothing_and_cannot_run_for_ever(tmp_path):
    (tmp_path / "other.json").write_text("false")
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}", "title": side} for side in "ab"]} for n in range(60)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hostile = [
            {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"},
            {"$ref": (tmp_path / "other.json").as_uri()},
            {"type": "no such type"},
            {"$defs": doubling | {"d60": False}, "$ref": "#/$defs/d0"},
            {"pattern": "^(a+)+$"},
        ]
        value = json.dumps("a" * 50 + "!")
        questions = [(json.dumps(schema).encode(), value) for schema in [*hostile, {"type": "string"}, CITY]]
        answers = list(SchemaChecker().fit(questions).values())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert answers[:3] == [None] * 3
    assert True not in answers[3:5]
    assert answers[5:] == [True, False]


def test_a_validator_that_keeps_dying_leaves_the_rest_unknown(monkeypatch):
    asked = []
    monkeypatch.setattr(schemas, "_ask_a_child", lambda questions: asked.append(questions) or b"")
    assert set(SchemaChecker().fit([(b"%d" % n, "1") for n in range(50)]).values()) == {None}
    assert len(asked) == 10


def test_ordinary_text_is_neither_a_loop_nor_broken(request):
    rng = random.Random(0)
    pages = [page.read_text() for page in (request.config.rootpath / "docs").glob("*.md")]
    texts = [page[at : at + rng.randint(200, 3000)] for page in pages for at in range(0, len(page), 700)]
    texts += ["São Tomé, château, 東京 and \x1b[31mred\x1b[0m\r\n", "\n".join(f"{n}. An item" for n in range(200))]
    assert not [text for text in texts if is_repetition(text) or has_broken_characters(text)]


@pytest.mark.parametrize("unit", ["!", " the", "I am sorry for the confusion. ", "好的"])
@pytest.mark.parametrize("ending", ["", " Done."])
def test_a_loop_is_repetition(unit, ending):
    assert is_repetition("The capital of Norway is Oslo." + unit * (10 + 200 // len(unit)) + ending)


@pytest.mark.parametrize("text", ["caf\ufffd", "cafÃ©", "itâ€™s", "a\x00b"])
def test_broken_characters(text):
    assert has_broken_characters(text)
