"""Reaching a server, and the check before the run."""

import socket
import socketserver
import ssl
import sys
import threading
import time
from contextlib import suppress

import pytest
import trustme

from tests.replayer.scripted import Scripted, delta
from tracekit.common.errors import InputError, TracekitError
from tracekit.replayer.http.pool import connections_at_start
from tracekit.replayer.options import ReplayOptions
from tracekit.replayer.plan import Deadlines, Endpoint, RequestSettings, Row
from tracekit.replayer.setup.probe import streams_without_acks
from tracekit.replayer.setup.target import Target
from tracekit.wire.urls import parse_url


@pytest.fixture
def tls(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


def test_certificates_are_verified(replay, tls, tmp_path):
    with Scripted(tls=tls) as server:
        with pytest.raises(TracekitError, match=r"certificate .* is not trusted"):
            replay({}, server.url)
        for options in ({"ca_file": tmp_path / "ca.pem"}, {"insecure": True}):
            run = replay({"input_tokens": [40, 300_000], "output_tokens": 500}, server.url, **options)
            assert run.requests.select("input_tokens", "output_chunks").rows() == [(40, 500), (300_000, 500)]


def test_handshakes_for_the_first_seconds_are_made_before_the_run(replay, tls):
    connections = []

    def count(call):
        connections.append(len(call.server._connections))
        call.answer()

    with Scripted(count, tls=tls) as server:
        run = replay({"arrival_ns": [0, *[10**9] * 29], "output_tokens": 200}, server.url, insecure=True)
    assert (set(run.requests["status"]), connections[0] >= 30) == ({"ok"}, True)


def test_short_replies_get_few_connections_ahead_and_plain_http_none():
    endpoints = [Endpoint(parse_url(url), ("127.0.0.1", 1)) for url in ("https://a", "http://b")]
    short, long = (connections_at_start(endpoints, [Row(0, output_tokens=tokens)] * 400) for tokens in (1, 1000))
    assert (short, long) == ([61, 0], [300, 0])


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        if not self.rfile.peek():
            return
        head = iter(self.rfile.readline, b"\r\n")
        self.server.heads.append(b"".join(head))
        with socket.create_connection(self.server.upstream) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(upstream, self.connection), daemon=True).start()
            pump(self.connection, upstream)


def pump(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def test_https_proxy_and_no_proxy(replay, tls, monkeypatch):
    with Scripted(tls=tls) as server, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.heads, proxy.upstream, proxy.daemon_threads = [], server.server_address, True
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:pw@127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("NO_PROXY", "example.invalid,127.0.0.1")
        assert (replay({}, server.url, insecure=True).requests["status"][0], proxy.heads) == ("ok", [])
        monkeypatch.delenv("NO_PROXY")
        assert replay({}, server.url, insecure=True).requests["status"][0] == "ok"
        proxy.shutdown()
    assert proxy.heads[0].startswith(b"CONNECT 127.0.0.1:%d " % server.server_address[1])
    assert all(b"Proxy-Authorization: Basic bWU6cHc=" in head for head in proxy.heads)


def test_sessions_stay_on_one_url_with_its_path_and_their_headers(replay, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-ours")
    trace = {"session": ["a\r\nX-Evil: 1", "é", "a\r\nX-Evil: 1", "é"]}
    with Scripted() as first, Scripted(host="::1") as second:
        urls = [f"{first.url}/gateway/team/v1/", f"{second.url}/d/chat/completions?api-version=1"]
        run = replay(trace, urls, session_header="X-Session", header=["X-Team: search"])
    assert {(call.id, call.path, call.headers["X-Session"]) for call in first.calls + second.calls} == {
        *((id_, "/gateway/team/v1/chat/completions", "a%0D%0AX-Evil:%201") for id_ in (0, 2)),
        *((id_, "/d/chat/completions?api-version=1", "%C3%A9") for id_ in (1, 3)),
    }
    headers = first.by_id()[2].headers
    assert (headers["X-Team"], headers["Authorization"]) == ("search", None)
    assert headers["X-Request-Id"] == f"{run.info.options['request_id_prefix']}-2"


def test_secrets_reach_the_server_and_no_file_even_when_echoed(replay, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-the-key")

    def echo(call):
        said = f"{call.path} {call.headers} {call.body}"
        return call.json({"error": said}, 400) if call.id else (call.start(delta(content=said)), call.end(delta(said)))

    options = {"api_key_env": "MY_KEY", "header": {"X-Token": "hush-hush"}, "extra_body": {"api_key": "in-the-body"}}
    with Scripted(echo) as server:
        run = replay(
            {"id": [0, 1]},
            server.url.replace("//", "//me:pass%40word@") + "/v1?key=in-the-query",
            server="anthropic",
            **options,
        )
    seen = f"{server.calls[0].path} {server.calls[0].headers} {server.calls[0].body}"
    stored = f"{run.requests.rows()} {run.chunks.rows()} {run.info} {run.report.to_dict()}"
    for secret in ("sk-the-key", "hush-hush", "in-the-body", "in-the-query", "bWU6cGFzc0B3b3Jk"):
        assert (secret in seen, secret in stored) == (True, False), secret
    assert ("[hidden]" in stored, "pass@word" in stored, server.calls[0].headers["x-api-key"]) == (
        True,
        False,
        "sk-the-key",
    )


def test_the_check_says_what_is_wrong_and_leaves_no_run(replay, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEKIT_API_KEY", "sk-wrong")
    with socket.socket() as unused, pytest.raises(TracekitError, match=r"Cannot connect to http://127\.0\.0\.1"):
        unused.bind(("127.0.0.1", 0))
        replay({}, f"127.0.0.1:{unused.getsockname()[1]}")
    refuse = lambda call: call.json({"error": call.headers["Authorization"]}, 401)  # noqa: E731
    with (
        Scripted(probe_script=refuse) as server,
        pytest.raises(TracekitError, match=r"refuses the API key \(HTTP 401: Bearer \[hidden\]"),
    ):
        replay({}, server.url)
    with Scripted(models=[{"id": "a", "max_model_len": 100}, {"id": "b"}]) as server:
        with pytest.raises(InputError, match=r"Unknown model 'c'.*a, b"):
            replay({"model": "c"}, server.url)
        with pytest.raises(
            InputError,
            match="1 prompts are longer than the server's context of 100 tokens, up to 500; the first is request 1",
        ):
            replay({"input_tokens": [40, 500]}, server.url, model="a")
        assert (server.calls, list(tmp_path.iterdir())) == ([], [])
        replay({"model": ["a", "b"]}, server.url)
    assert {call.id: call.body["model"] for call in server.calls} == {0: "a", 1: "b"}


def test_the_probe_drops_what_a_strict_server_refuses(replay):
    def strict(call):
        unknown = {"max_tokens", "ignore_eos", "continuous_usage_stats"} & {
            *call.body,
            *call.body.get("stream_options", ()),
        }
        return call.json({"error": f"unknown {unknown}"}, 400) if unknown else call.answer()

    with Scripted(strict, probe_script=strict, models=None) as server:
        assert replay({}, server.url).requests.select("status", "input_tokens").row(0) == ("ok", 40)
    body = server.calls[0].body
    assert (body["max_completion_tokens"], body["stream_options"]) == (4, {"include_usage": True})


def test_a_probe_that_teaches_nothing_does_not_stop_the_run(replay):
    with Scripted(probe_script=lambda call: call.json({}, 500), models=[{"id": "m", "owned_by": "vllm"}]) as server:
        run = replay({}, server.url)
    assert (run.requests["input_tokens"][0], run.info.target.templates, run.info.target.server) == (50, {}, "vllm")
    assert {"cache_salt", "skip_special_tokens"} < server.calls[0].body.keys()


@pytest.mark.parametrize(
    "options",
    [
        *({"speed": speed} for speed in ("0", "-1", "nan", "inf", "fast", "1e999")),
        *({"duration": time} for time in ("0", "-1s", "nan", "1e99h", "5 parsecs", "")),
        *({"concurrency": 0}, {"workers": 10**6}, {"warmup": -1}, {"mode": "half"}, {"loop": True}, {"server": "x"}),
        *({"header": ["A: b\r\nC: d"]}, {"header": ["no colon"]}, {"session_header": "a b"}, {"extra_body": "[]"}),
        *(
            {"max_error_rate": "20"},
            {"ca_file": "missing.pem"},
            {"api_key_env": "NOT_SET"},
            {"workers": 3, "concurrency": 2},
        ),
    ],
)
def test_an_odd_option_is_refused_by_name(options):
    with pytest.raises(InputError, match="--" + next(iter(options)).replace("_", "-")):
        Target(ReplayOptions(**options))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can delay its acknowledgements")
def test_acknowledgements_are_not_delayed_for_a_server_that_waits_for_them():
    def stream(call):
        call.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)
        call.start()
        for _ in range(16):
            time.sleep(0.005)
            call.events(delta(content="a"))
        call.end(delta("length"))

    with Scripted(probe_script=stream) as server:
        target = Target(ReplayOptions(url=server.url))
        assert not streams_without_acks(target.endpoint(target.urls[0]), RequestSettings(), Deadlines(), "chat", None)
