"""The corners of HTTP that real clients and networks reach."""

import select
import socket
import ssl
import threading
from contextlib import suppress

import pytest
import trustme

from tests.recorder.test_proxy import BODY, CHAT, post, proxied
from tests.recorder.upstream import CLOSE, DONE, END, OPENING, answer, chunk, frame, whole
from tracekit.common.sockets import listen, url_of


def request(headers=b"", version=b"1.1"):
    return b"POST %b HTTP/%b\r\n%bContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), version, headers, len(BODY), BODY)


def all_that_answers(client, sent):
    with socket.create_connection((client.host, client.port), 30) as raw:
        raw.sendall(sent)
        return b"".join(iter(lambda: raw.recv(65536), b""))


def test_a_websocket_on_an_apis_route_is_sent_back_to_http(upstream):
    with proxied(upstream.url) as (client, _):
        client.request("GET", "/v1/responses", headers={"Connection": "Upgrade", "Upgrade": "websocket"})
        assert client.getresponse().status == 426
    assert upstream.requests.empty()


def test_an_offer_of_http_2_is_declined_and_keeps_its_body(upstream):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    with proxied(upstream.url) as (client, captured):
        assert [post(client, headers=offer).read() for _ in range(2)] == [answer()] * 2
        assert [captured().status for _ in range(2)] == ["ok"] * 2
    _, headers, body = upstream.requests.get()
    assert (body, offer.keys() & dict(headers)) == (BODY, set())


def test_pipelined_requests_are_answered_in_order_and_expect_is_met(upstream):
    upstream.scripts += [[b"HTTP/1.1 103 Early\r\n\r\n", whole(answer("one"))], [whole(answer("two"))]]
    with proxied(upstream.url) as (client, captured):
        got = all_that_answers(client, request(b"Expect: 100-continue\r\n") + request(b"Connection: close\r\n"))
        assert [captured().reply[0]["content"] for _ in range(2)] == ["one", "two"]
    assert got.startswith(b"HTTP/1.1 100 Continue\r\n\r\n" + whole(answer("one")))
    assert got.endswith(b"Connection: close\r\n\r\n" + answer("two"))


def test_an_http_1_0_caller_gets_no_chunks(upstream):
    upstream.scripts.append([OPENING, chunk(frame("a", "stop")), chunk(DONE), END])
    with proxied(upstream.url) as (client, captured):
        assert all_that_answers(client, request(version=b"1.0")).endswith(b"\r\n\r\n" + frame("a", "stop") + DONE)
        assert captured().status == "ok"


def test_a_reply_that_ends_by_closing_is_whole(upstream):
    upstream.scripts.append([b"HTTP/1.0 200 OK\r\n\r\n", answer(), CLOSE])
    with proxied(upstream.url) as (client, captured):
        assert (post(client).read(), captured().status) == (answer(), "ok")


def test_a_head_request_does_not_wait_for_a_body(upstream):
    upstream.scripts.append([b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"])
    with proxied(upstream.url) as (client, captured):
        client.request("HEAD", "/")
        reply = client.getresponse()
        assert (reply.getheader("Content-Length"), reply.read()) == ("9", b"")
        assert (post(client).read(), captured().status) == (answer(), "ok")


@pytest.mark.parametrize("sent", [b"\x16\x03\x01 not HTTP", request(b"Transfer-Encoding: chunked\r\n")])
def test_what_is_not_http_gets_400_and_goes_no_further(upstream, sent):
    with proxied(upstream.url) as (client, _):
        assert all_that_answers(client, sent).startswith(b"HTTP/1.1 400")
    assert upstream.requests.empty()


def test_an_upstream_that_does_not_speak_http_gives_502(upstream):
    upstream.scripts.append([b"SSH-2.0\r\n"])
    with proxied(upstream.url) as (client, captured):
        assert (post(client).status, captured().status) == (502, "failed")


def test_a_caller_that_does_not_read_holds_up_the_upstream(upstream):
    megabytes, all_sent = 64, threading.Event()
    upstream.scripts.append([OPENING, *[chunk(bytes(1 << 20))] * megabytes, END, all_sent.set])
    with proxied(upstream.url) as (client, _):
        client.request("GET", "/large")
        assert not all_sent.wait(0.3)
        assert len(client.getresponse().read()) == megabytes << 20


def test_https_proxy_is_asked_for_a_tunnel(upstream, monkeypatch, tmp_path):
    authority, context, asked = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    upstream.socket = context.wrap_socket(upstream.socket, server_side=True)

    def tunnel():
        with listener.accept()[0] as near, socket.create_connection(upstream.server_address) as far, suppress(OSError):
            asked.append(near.recv(65536))
            near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if source is near else near).sendall(data)

    with listen("127.0.0.1", 0) as listener:
        threading.Thread(target=tunnel, daemon=True).start()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("https_proxy", url_of(listener).replace("//", "//me:word@"))
        monkeypatch.setenv("no_proxy", "")
        with proxied(upstream.url.replace("http", "https")) as (client, captured):
            assert [post(client).read() for _ in range(2)] == [answer()] * 2
            assert [captured().status for _ in range(2)] == ["ok"] * 2
    assert asked[0].startswith(b"CONNECT 127.0.0.1:%d " % upstream.server_port)
    assert b"Proxy-Authorization: Basic bWU6d29yZA==" in asked[0]
    assert "Proxy-Authorization" not in dict(upstream.requests.get()[1])
