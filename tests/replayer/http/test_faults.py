"""Servers that misbehave. Each request must end in one state, with its own error_kind, and the run must end."""

import gzip
import time

import pytest

from tests.replayer.scripted import STREAM_HEAD, Call, Scripted, delta, framed
from tracekit.common.units import MS

TOKEN = delta(content="a")


def forever(data, pause=0.02, first=STREAM_HEAD):
    def script(call):
        call.raw(first)
        for _ in range(1000):
            call.raw(data)
            time.sleep(pause)

    return script


def then_close(data):
    return lambda call: (call.raw(data), call.hang_up())


FAULTS = [
    ("http_429", lambda call: call.json({"error": {"message": "slow down"}}, 429)),
    ("http_502", lambda call: call.json(b"<html>Bad gateway</html>", 502)),
    ("http_307", lambda call: call.raw(b"HTTP/1.1 307 X\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n")),
    ("bad_reply", lambda call: call.json(b"<html>Sign in</html>")),
    ("empty_reply", lambda call: call.json(b"")),
    ("error_frame", lambda call: (call.start(TOKEN), call.end({"error": {"message": "out of memory"}}))),
    ("aborted", lambda call: (call.start(TOKEN), call.end(delta("abort")))),
    ("cut_stream", then_close(STREAM_HEAD + framed(TOKEN))),
    ("cut_stream", lambda call: (call.start(TOKEN), call.end())),
    ("closed", Call.hang_up),
    ("reset", Call.reset),
    ("bad_http", then_close(b"\x00\xffgarbage\r\n\r\n")),
    ("bad_http", then_close(STREAM_HEAD + b"not a chunk\r\n")),
    ("bad_http", forever(b"X: " + b"y" * 60_000 + b"\r\n", 0, b"HTTP/1.1 200 OK\r\n")),
    ("compressed", then_close(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(b"data: {}\n\n"))),
    ("timeout", Call.wait_for_close),
    ("timeout", forever(framed(b": ping\n\n"))),
    ("timeout", forever(b"x", first=b"HTTP/1.1 200 OK\r\nX: ")),
    ("timeout", lambda call: (call.start(TOKEN, delta("stop")), call.wait_for_close())),
    ("too_long", forever(framed(TOKEN))),
    (
        None,
        then_close(
            b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.0 200 OK\r\n\r\n"
            + b'data:{"choices":[{"finish_reason":"stop"}]}\r\n\r\n'
        ),
    ),
    (None, lambda call: (call.start(b"data: \xff{\n\n", delta(content="x" * 3_000_000)), call.end(delta("stop")))),
    (None, lambda call: (call.start(TOKEN, delta("stop"), b"data: [DONE]\n\n"), call.wait_for_close())),
]


def test_each_fault_has_its_own_kind(replay):
    with Scripted(lambda call: FAULTS[call.id][1](call)) as server:
        run = replay({"id": range(len(FAULTS))}, server.url, timeout="2s", max_time="3s")
    assert run.requests.select("status", "error_kind").rows() == [
        ("failed" if kind else "ok", kind) for kind, _ in FAULTS
    ]
    assert run.requests["error"][0] == "slow down"
    assert b"\xff{" in run.chunks["data"]
    assert len(server.calls) == len(FAULTS), "nothing is retried"


def test_a_line_without_end_is_cut_off_at_the_size_limit(replay):
    with Scripted(forever(framed(b"x" * 1_000_000), 0, STREAM_HEAD + framed(b"data: "))) as server:
        assert replay({}, server.url).requests["error_kind"].to_list() == ["too_large"]


def test_a_server_that_does_not_read_the_request(replay):
    def answer_at_once(call):
        call.start(TOKEN)
        call.end(delta("stop"))
        time.sleep(5)

    with Scripted() as server:
        server.unread = {
            0: lambda _: time.sleep(5),
            1: answer_at_once,
            2: lambda call: (call.json({}, 413), time.sleep(5)),
        }
        requests = replay({"input_tokens": [4_000_000] * 3}, server.url, timeout="1.5s").requests
    assert requests["error_kind"].to_list() == ["upload_timeout", "early_reply", "http_413"]


def test_a_server_that_goes_down_and_comes_back(replay):
    def restart(call):
        call.answer()
        server.__exit__()
        time.sleep(1.7)
        with Scripted(port=server.server_address[1]):
            time.sleep(3)

    with Scripted(restart) as server:
        requests = replay({"arrival_ns": [0, 1000 * MS, 2700 * MS]}, server.url).requests
    assert requests.select("error_kind", requests["sent_ns"].is_null()).rows() == [
        (None, False),
        ("connect", True),
        (None, False),
    ]


CHAIN = {"parents": [[id_ - 1] if id_ else [] for id_ in range(40)], "think_ns": 0}


def test_a_server_that_promises_keep_alive_and_then_closes_fails_nothing(replay):
    with Scripted(lambda call: (call.answer(), time.sleep(0.005), call.hang_up())) as server:
        assert replay(CHAIN, server.url).requests["status"].to_list() == ["ok"] * 40


def test_connections_are_reused_and_a_reset_on_one_has_its_own_kind(replay):
    def script(call):
        is_reused = sum(seen.peer == call.client_address for seen in server.calls) > 1
        return call.reset() if is_reused else call.answer()

    with Scripted(script) as server:
        requests = replay(CHAIN | {"think_ns": 20 * MS}, server.url).requests
    assert set(requests["error_kind"]) == {None, "stale_connection"}


def test_an_idle_connection_is_dropped_before_the_servers_five_seconds(replay):
    with Scripted() as server:
        replay({"arrival_ns": [0, 4900 * MS]}, server.url)
    assert server.calls[0].peer != server.calls[1].peer


@pytest.mark.parametrize(("limit", "ended"), [("50%", "error_rate"), (None, "complete")])
def test_a_storm_of_429s(replay, limit, ended):
    trace = {"arrival_ns": [*[0] * 30, (60_000 if limit else 1) * MS]}
    with Scripted(lambda call: call.json({}, 429)) as server:
        run = replay(trace, server.url, max_error_rate=limit)
    assert (run.info.ended, run.requests.height, run.report.exit_status) == (ended, 30 if limit else 31, 1)
