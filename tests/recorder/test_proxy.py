import asyncio
import gzip
import json
import queue
import socket
import ssl
import threading
import zlib
from contextlib import closing, contextmanager
from http.client import HTTPConnection, IncompleteRead

import aiohttp
import pyarrow as pa
import pytest
import trustme
import uvloop
from aiohttp import web

from tests.recorder.upstream import CLOSE, DONE, END, HANG, OPENING, USAGE, answer, chunk, frame, whole
from tracekit.common.sockets import listen, url_of
from tracekit.link.capture import Capture, to_call
from tracekit.recorder.proxy import Proxy
from tracekit.recorder.usage import UsageFilter
from tracekit.wire.urls import parse_url

CHAT = "/v1/chat/completions"
BODY = b'{"model": "m",  "stream": true, "messages": [{"role": "user", "content": "hi"}]}'


@contextmanager
def proxied(url, add_usage=False, unverified=()):
    """A connection to a proxy, and a function that gives the next exchange that it captured."""
    captures, stop, upstream = queue.Queue(), threading.Event(), parse_url(url)
    proxy = Proxy(upstream, captures.put, under_base=upstream.base in url, add_usage=add_usage, unverified=unverified)

    async def serve():
        async with proxy.serving(listener):
            await asyncio.to_thread(stop.wait)

    with listen("127.0.0.1", 0) as listener, closing(HTTPConnection(*listener.getsockname(), timeout=30)) as client:
        thread = threading.Thread(target=uvloop.run, args=(serve(),))
        thread.start()
        try:
            yield client, lambda: to_call(captures.get(timeout=30))
        finally:
            stop.set()
            thread.join()
    assert captures.empty()


def post(client, body=BODY, path=CHAT, headers=None):
    client.request("POST", path, body, headers or {})
    return client.getresponse()


def test_status_headers_and_bytes_pass_unchanged_both_ways(upstream):
    headers = b"Location: http://127.0.0.1:1/\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nContent-Encoding: gzip\r\n"
    upstream.scripts.append([whole(b"\xff\x00", b"307 Look There", headers)])
    with proxied(upstream.url) as (client, _):
        client.request(
            "PUT", "/a%2Fb//../c?x=%7E&x=a+b", b"\xfe", {"X-Long": "x" * 20_000, "Connection": "Hop", "Hop": "1"}
        )
        reply = client.getresponse()
        assert (reply.status, reply.reason, reply.read()) == (307, "Look There", b"\xff\x00")
        assert "".join(f"{k}: {v}\r\n" for k, v in reply.getheaders()) == f"{headers.decode()}Content-Length: 2\r\n"
        client.request("GET", "/again")
        client.getresponse().read()
    host = ("Host", upstream.url.removeprefix("http://"))
    assert upstream.requests.get() == (
        "PUT /a%2Fb//../c?x=%7E&x=a+b HTTP/1.1",
        [host, ("Accept-Encoding", "identity"), ("Content-Length", "1"), ("X-Long", "x" * 20_000)],
        b"\xfe",
    )
    assert upstream.requests.get()[1] == [host, ("Accept-Encoding", "identity")]


@pytest.mark.parametrize(
    ("given", "asked", "sent"),
    [
        ("", "/v1/models", "/v1/models"),
        ("", "/models", "/models"),
        ("", "/messages", "/v1/messages"),
        ("/v1/", "/v1/models", "/v1/models"),
        ("/v1", "/models", "/v1/models"),
        ("/team/v1", "/metrics", "/team/metrics"),
        ("/team?key=1", "/v1/models?a=2", "/team/v1/models?a=2&key=1"),
        ("", "http://127.0.0.1:1/v1/models", "/v1/models"),
        ("", "//127.0.0.1:1/x", "//127.0.0.1:1/x"),
    ],
)
def test_a_path_goes_under_the_upstreams_and_nowhere_else(upstream, given, asked, sent):
    with proxied(upstream.url + given) as (client, _):
        client.request("GET", asked)
        assert client.getresponse().status == 200
    assert upstream.requests.get()[0] == f"GET {sent} HTTP/1.1"


def test_a_chunk_passes_before_the_next_is_sent(upstream):
    go_on = threading.Event()
    upstream.scripts.append([OPENING, chunk(frame("He")), go_on, chunk(frame("llo", "stop") + USAGE + DONE), END])
    with proxied(upstream.url) as (client, captured):
        reply = post(client)
        assert reply.read1() == frame("He")
        go_on.set()
        assert reply.read() == frame("llo", "stop") + USAGE + DONE
        exchange = captured()
    assert upstream.requests.get()[2] == BODY
    assert (exchange.status, exchange.input_tokens, exchange.output_tokens) == ("ok", 11, 2)
    assert exchange.reply == [{"role": "assistant", "content": "Hello"}]
    assert 0 < exchange.ttft_ns < exchange.end_ns - exchange.start_ns


@pytest.mark.parametrize(
    ("script", "status", "tokens"),
    [
        ([], "cancelled", 0),
        ([OPENING + chunk(frame("a") + frame("b"))], "cancelled", 2),
        ([OPENING + chunk(frame("a", "stop") + DONE)], "ok", 1),
    ],
)
def test_a_caller_that_hangs_up_closes_the_upstream_request(upstream, script, status, tokens):
    upstream.scripts.append([*script, HANG])
    with proxied(upstream.url) as (client, captured):
        client.request("POST", CHAT, BODY)
        upstream.requests.get(timeout=30)
        if script:
            client.getresponse().read1()
        client.close()
        assert upstream.hung_up.wait(30)
        exchange = captured()
    assert (exchange.status, exchange.output_tokens, exchange.tokens_source) == (status, tokens, "estimate")


def test_a_reply_that_breaks_off_does_so_for_the_caller_too(upstream):
    upstream.scripts += [[OPENING + chunk(frame("a")), CLOSE]] * 20
    with proxied(upstream.url) as (client, captured):
        for _ in range(20):
            with pytest.raises(IncompleteRead) as cut:
                post(client).read()
            client.close()
            assert (cut.value.partial, captured().status) == (frame("a"), "failed")


def test_header_bytes_that_are_not_utf8_do_no_harm(upstream):
    upstream.scripts.append([whole(answer(), headers=b"X-Name: caf\xe9\r\n")])
    with proxied(upstream.url) as (client, captured):
        reply = post(client, headers={"X-Session-Id": b"caf\xe9"})
        assert reply.read() == answer()
        assert captured().status == "ok"


@pytest.mark.parametrize(("code", "status"), [(429, "rejected"), (308, "rejected"), (503, "failed"), (200, "failed")])
def test_an_error_passes_and_its_text_is_not_kept(upstream, code, status):
    upstream.scripts.append([whole(b'{"error": "bad key sk-1"}', b"%d X" % code)])
    with proxied(upstream.url) as (client, captured):
        reply = post(client)
        assert (reply.status, reply.read()) == (code, b'{"error": "bad key sk-1"}')
        exchange = captured()
    assert (exchange.status, exchange.reply, exchange.output_tokens) == (status, (), None)


def test_an_upstream_that_is_down_gives_502_without_the_query():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with proxied(f"{url_of(closed)}?key=SECRET") as (client, captured):
            reply = post(client, path=f"{CHAT}?key=SECRET")
            said = reply.read()
            assert (reply.status, captured().status) == (502, "failed")
    assert b"Connection refused" in said
    assert b"SECRET" not in said


def test_a_kept_connection_that_the_upstream_closes_costs_the_caller_nothing(upstream):
    upstream.scripts += [[whole(answer())], [CLOSE]]
    with proxied(upstream.url) as (client, captured):
        assert [post(client).read() for _ in range(2)] == [answer()] * 2
        assert [captured().status for _ in range(2)] == ["ok"] * 2


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_of_tens_of_megabytes_passes(upstream, chunked):
    body = BODY.replace(b"hi", b"x" * 20_000_000)
    with proxied(upstream.url) as (client, captured):
        assert post(client, iter([body[:9], body[9:]]) if chunked else body).read() == answer()
        assert len(captured().body["messages"][0]["content"]) == 20_000_000
    assert upstream.requests.get()[2] == body


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "br", "zstd"])
def test_compressed_bodies_pass_as_they_are_and_are_recorded(upstream, encoding):
    def packed(data):
        own = {"gzip": lambda: gzip.compress(data, mtime=0), "deflate": lambda: zlib.compress(data)}
        return own.get(encoding, lambda: pa.compress(data, encoding.replace("br", "brotli"), asbytes=True))()

    upstream.scripts.append([whole(packed(answer()), headers=b"Content-Encoding: %b\r\n" % encoding.encode())])
    with proxied(upstream.url) as (client, captured):
        assert post(client, packed(BODY), headers={"Content-Encoding": encoding}).read() == packed(answer())
        exchange = captured()
    assert upstream.requests.get()[2] == packed(BODY)
    assert (exchange.body, exchange.reply[0]["content"]) == (json.loads(BODY), "Hello")


def test_add_usage_asks_for_counts_and_hides_them_only_from_an_app_that_did_not_ask(upstream):
    stream = frame("a", "stop") + USAGE + DONE
    upstream.scripts += [[whole(stream)]] * 2
    with proxied(upstream.url, add_usage=True) as (client, captured):
        assert post(client).read() == frame("a", "stop") + DONE
        asking = upstream.requests.get()[2]
        assert json.loads(asking) == {**json.loads(BODY), "stream_options": {"include_usage": True}}
        assert post(client, asking).read() == stream
        exchange, _ = captured(), captured()
    assert (exchange.body, exchange.input_tokens) == (json.loads(BODY), 11)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_the_usage_frame_is_hidden_wherever_the_stream_is_cut(ending):
    stream = (frame("a") + USAGE + DONE).replace(b"\n", ending)
    for at in range(len(stream)):
        hider = UsageFilter()
        assert hider.feed(stream[:at]) + hider.feed(stream[at:]) == (frame("a") + DONE).replace(b"\n", ending)


def test_a_websocket_passes():
    async def echo(request):
        await (peer := web.WebSocketResponse()).prepare(request)
        await peer.send_str(await peer.receive_str() + request.headers["X-Key"])
        await peer.close(code=4001)
        return peer

    async def talk(listener, port):
        server = await asyncio.get_running_loop().create_server(web.Server(echo), sock=listener)
        async with aiohttp.ClientSession() as session:
            peer = await session.ws_connect(f"http://127.0.0.1:{port}/v1/realtime", headers={"X-Key": "b"})
            await peer.send_str("a")
            heard = [(await peer.receive()).data for _ in range(2)]
        server.close()
        return heard

    with listen("127.0.0.1", 0) as listener, proxied(url_of(listener)) as (client, _):
        assert asyncio.run(talk(listener, client.port)) == ["ab", 4001]


@pytest.mark.parametrize(
    ("headers", "hints"),
    [
        ({"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}, ("s", "a", None)),
        ({"session_id": "s", "thread_id": "s"}, ("s", None, None)),
        ({"x-acme-session-id": "s"}, ("s", None, None)),
        ({"x-mine": "m", "x-session-id": "s"}, ("m", None, None)),
        ({"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}, (None, None, "a" * 32)),
        ({"traceparent": f"00-{'0' * 32}-{'b' * 16}-01"}, (None, None, None)),
    ],
)
def test_session_headers(headers, hints):
    exchange = to_call(Capture("chat", 0, headers, [BODY]), "X-Mine")
    assert (exchange.session, exchange.agent, exchange.trace) == hints


def test_a_key_that_names_the_session_is_not_stored():
    assert "sk-1" not in to_call(Capture("chat", 0, {"authorization": "sk-1"}, [BODY]), "Authorization").session


def test_a_certificate_that_is_not_trusted_gives_502(upstream):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    upstream.socket = context.wrap_socket(upstream.socket, server_side=True)
    with proxied(upstream.url.replace("http", "https")) as (client, captured):
        reply = post(client)
        assert (reply.status, b"TLS failed" in reply.read(), captured().status) == (502, True, "failed")
    assert upstream.requests.empty()
