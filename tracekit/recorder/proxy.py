"""The reverse proxy. It parses no body, so that recording cannot slow or break the traffic."""

import asyncio
import itertools
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from http import HTTPStatus
from time import monotonic_ns
from typing import NamedTuple
from urllib.parse import urlsplit

from tracekit.common.jsonio import dumps
from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.common.units import MS
from tracekit.link.capture import Capture
from tracekit.recorder.connection import LAST_CHUNK, Headers, ProxiedMessage, ProxyConnection, chunked, head_bytes
from tracekit.recorder.providers import ANTHROPIC, Provider, serves
from tracekit.recorder.unrecorded import UnrecordedRoutes
from tracekit.recorder.upstream import NoAnswerError, UpstreamPool, reason_of
from tracekit.recorder.usage import UsageFilter, asking_for_usage
from tracekit.wire.apis import APIS, api_at
from tracekit.wire.urls import Url, basic_credentials

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"proxy-authenticate", b"te"}
_HOP_BY_HOP |= {b"trailer", b"transfer-encoding", b"upgrade", b"host", b"expect"}
_KEY_HEADERS = {b"authorization", b"x-api-key", b"api-key"}
_TO_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_IN_CHUNKS = (b"Transfer-Encoding", b"chunked")
_READ_WHOLE_BYTES = 1 << 20  # a body up to this size is at hand to be sent again
_STALE_WITHIN_NS = 250 * MS  # a connection that closes later than this may have been working on the request


class _Upstream(NamedTuple):
    url: Url
    under_base: bool
    pool: UpstreamPool


class Proxy:
    def __init__(
        self,
        upstream: Url,
        on_capture: Callable[[Capture], None],
        *,
        under_base: bool,
        add_usage: bool,
        unverified: Sequence[Provider] = (),
        by_api: Mapping[str, tuple[Url, bool]] | None = None,
    ) -> None:
        """With `under_base`, the upstream was given with its /v1, so /chat/completions belongs under that too.

        The key of an `unverified` provider is sent on only once the upstream has shown that it serves that API.
        `by_api` has the upstreams of APIs that have their own, each with its `under_base`.
        """
        self._upstream, self._on_capture = upstream, on_capture
        self._add_usage, self._unverified = add_usage, list(unverified)
        given = {"": (upstream, under_base), **(by_api or {})}
        self._upstreams = {api: _Upstream(url, under, UpstreamPool(url)) for api, (url, under) in given.items()}
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False
        self.recording = True
        self.in_flight = 0  # of the requests being recorded
        self.resent = 0
        self.unrecorded = UnrecordedRoutes()
        self.problem = ""

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: ProxyConnection(self._accept), sock=listener, backlog=4096)
        try:
            yield
        finally:
            server.close()
            self._is_stopping = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for upstream in self._upstreams.values():
                upstream.pool.close()

    def _accept(self, caller: ProxyConnection) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(self._serve(caller))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _serve(self, caller: ProxyConnection) -> None:
        """Is cancelled when the caller hangs up."""
        try:
            while request := await caller.next_message():
                may_go_on = await self._handle(caller, request)
                if not may_go_on or _closing_notice(request):
                    break
                caller.pour(request, _discard)  # the reply may have come before the whole body
        finally:
            caller.transport.close()

    async def _handle(self, caller: ProxyConnection, request: ProxiedMessage) -> bool:
        """Answers one request. Returns whether the answer was whole."""
        path, query = _path_and_query(request.target)
        api, is_post = api_at(path), request.method == b"POST"
        if request.asks_for_websocket and api:
            # Calls inside a WebSocket cannot be recorded. On this status, Codex sends them as POSTs instead.
            return _refuse(
                caller, request, HTTPStatus.UPGRADE_REQUIRED, "Send this call as a POST, so that it is recorded."
            )
        if provider := await self._owner_of_foreign_key(request, path):
            self.problem = (
                f"{self._upstream.origin} does not serve {provider.routes[0]}, so a key was kept from it."
                f" Set {provider.url_variables[0]} to that provider's address, and its calls will go straight there."
            )
            self.unrecorded.count(path, "refused")
            return _refuse(caller, request, HTTPStatus.NOT_FOUND, self.problem)
        target = self._target(path, query)
        if self.recording and api and is_post:
            return await self._record(caller, request, target, api.name)
        if self.recording and (is_post or request.asks_for_websocket):
            self.unrecorded.count(path, "" if is_post else "WebSocket")
        return await self._relay(caller, request, target, api.name if api else "", None)

    async def _owner_of_foreign_key(self, request: ProxiedMessage, path: str) -> Provider | None:
        provider = next((each for each in self._unverified if any(route in path for route in each.routes)), None)
        if provider is None or not _KEY_HEADERS & request.by_name.keys():
            return None
        if not await asyncio.to_thread(serves, self._upstream, provider):
            return provider
        self._unverified = [each for each in self._unverified if each is not provider]
        return None

    async def _record(self, caller: ProxyConnection, request: ProxiedMessage, target: bytes, api: str) -> bool:
        capture = Capture(api, monotonic_ns(), number=next(self._numbers), server=self._upstream.origin)
        capture.query = target.partition(b"?")[2].decode("latin-1")
        capture.connection = str(caller.transport.get_extra_info("peername"))
        self.in_flight += 1
        try:
            return await self._relay(caller, request, target, api, capture)
        except asyncio.CancelledError:
            capture.hung_up, capture.unfinished = True, self._is_stopping
            raise
        finally:
            self.in_flight -= 1
            capture.end_ns = monotonic_ns()
            capture.headers = _decoded_headers(request)
            self._on_capture(capture)

    async def _relay(
        self, caller: ProxyConnection, request: ProxiedMessage, target: bytes, api: str, capture: Capture | None
    ) -> bool:
        upstream = self._upstream_for(api)
        if request.by_name.get(b"expect", b"").lower() == b"100-continue":
            caller.write(head_bytes(b"HTTP/1.1 100 Continue", []))
        headers, body, usage = self._headers_for_upstream(request, upstream.url), None, None
        may_ask = self._add_usage and capture and APIS[capture.api].usage_is_optional
        is_small = (request.length or 0) <= (MAX_BODY_BYTES if may_ask else _READ_WHOLE_BYTES)
        if is_small and not (request.is_chunked or request.asks_for_websocket):
            pieces = capture.body if capture else []
            caller.pour(request, pieces.append)
            if not await request.is_whole:
                return False
            body = b"".join(pieces)
            if capture:
                capture.upload_end_ns = monotonic_ns()
            if may_ask and (asking := asking_for_usage(body)):
                body, usage = asking, UsageFilter()
                headers = _without(headers, b"content-length", b"accept-encoding")
                headers += [(b"Content-Length", b"%d" % len(body)), (b"Accept-Encoding", b"identity")]
        head = head_bytes(b"%b %b HTTP/1.1" % (request.method, target), headers)

        server, reply, is_reusable = upstream.pool.kept(), None, False
        try:
            if server and body is not None:
                sent_ns = monotonic_ns()
                server.write(head + body)
                reply = await _final_reply(server)
                if not reply and monotonic_ns() - sent_ns <= _STALE_WITHIN_NS:
                    # The upstream was just closing this kept connection. That is the proxy's fault, so try again.
                    self.resent += 1
                    server = await upstream.pool.connect()
                    server.write(head + body)
                    reply = await _final_reply(server)
            else:
                server = server or await upstream.pool.connect()
                server.write(head + (body or b""))
                if body is None:
                    _upload(caller, request, server, capture)
                reply = await _final_reply(server)
            if not reply:
                raise NoAnswerError("it closed the connection")
            is_whole = await _pass_on(server, reply, caller, request, capture, usage)
            is_reusable = is_whole and reply.keeps_alive and request.is_whole.done() and request.method != b"HEAD"
            return is_whole
        except OSError as error:
            self.problem = f"{upstream.url.origin} gave no answer: {reason_of(error)}."
            return _refuse(caller, request, HTTPStatus.BAD_GATEWAY, self.problem)
        finally:
            caller.source = None
            if server and is_reusable:
                server.source = None
                upstream.pool.keep(server)
            elif server and request.asks_for_websocket:
                server.transport.close()
            elif server:
                server.transport.abort()  # which stops the upstream's work

    def _headers_for_upstream(self, request: ProxiedMessage, upstream: Url) -> Headers:
        headers = [(b"Host", upstream.authority.encode()), *_end_to_end(request)]
        if upstream.userinfo and b"authorization" not in request.by_name:
            headers.append((b"Authorization", basic_credentials(upstream.userinfo).encode()))
        if request.asks_for_websocket:
            return headers + _TO_WEBSOCKET
        return [*headers, _IN_CHUNKS] if request.is_chunked else headers

    def _upstream_for(self, api: str) -> _Upstream:
        return self._upstreams.get(api) or self._upstreams[""]

    def _target(self, path: str, query: str) -> bytes:
        """Only the path and the query are the caller's to choose."""
        api = api_at(path)
        upstream, under_base, _ = self._upstream_for(api.name if api else "")
        lacks_v1 = path in ("/models", "/embeddings") or (api and api.path == f"/v1{path}")
        if path == "/v1" or path.startswith("/v1/"):
            path = upstream.base + path.removeprefix("/v1")
        elif (under_base and lacks_v1) or path in ANTHROPIC.routes:  # some clients expect /v1 in its base URL
            path = upstream.base + path
        else:
            path = upstream.root + path
        query = "&".join(filter(None, [query, upstream.query]))
        return (f"{path}?{query}" if query else path).encode("latin-1")


def _decoded_headers(message: ProxiedMessage) -> dict[str, str]:
    return {name.decode(): text.decode(errors="replace") for name, text in message.by_name.items()}


def _path_and_query(target: bytes) -> tuple[str, str]:
    path, _, query = target.decode("latin-1").partition("?")
    return path if path.startswith("/") else "/" + urlsplit(path).path.removeprefix("/"), query


def _upload(caller: ProxyConnection, request: ProxiedMessage, server: ProxyConnection, capture: Capture | None) -> None:
    """Sends on a body as it comes."""
    room, in_chunks = MAX_BODY_BYTES, request.is_chunked

    def send(data: bytes) -> None:
        nonlocal room
        if capture and (room := room - len(data)) >= 0:
            capture.body.append(data)
        server.write(chunked(data) if in_chunks else data)

    def finish(is_whole: asyncio.Future[bool]) -> None:
        if is_whole.cancelled() or not is_whole.result():
            return
        if capture:
            capture.upload_end_ns = monotonic_ns()
        if in_chunks:
            server.write(LAST_CHUNK)

    server.source = caller
    caller.pour(request, send)
    request.is_whole.add_done_callback(finish)


async def _final_reply(server: ProxyConnection) -> ProxiedMessage | None:
    while (reply := await server.next_message()) and reply.status < 200 and not reply.asks_for_websocket:
        pass
    return reply


async def _pass_on(
    server: ProxyConnection,
    reply: ProxiedMessage,
    caller: ProxyConnection,
    request: ProxiedMessage,
    capture: Capture | None,
    usage: UsageFilter | None,
) -> bool:
    """Gives the caller the reply. Returns whether it was whole."""
    headers, encoding = _end_to_end(reply), reply.by_name.get(b"content-encoding", b"").decode(errors="replace")
    if reply.status != HTTPStatus.OK or encoding not in ("", "identity"):
        usage = None
    has_body = request.method != b"HEAD" and reply.status not in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED)
    in_chunks = False
    if reply.status == HTTPStatus.SWITCHING_PROTOCOLS:
        headers += _TO_WEBSOCKET
    elif has_body and (usage or reply.length is None):
        in_chunks = not request.is_http_1_0
        headers = _without(headers, b"content-length") + ([_IN_CHUNKS] if in_chunks else [])
    if reply.status != HTTPStatus.SWITCHING_PROTOCOLS:
        headers += _closing_notice(request)
    if capture:
        capture.http_status, capture.reply_encoding = reply.status, encoding
        capture.reply_headers = _decoded_headers(reply)
    caller.write(head_bytes(b"HTTP/1.1 %d %b" % (reply.status, reply.reason), headers))
    if not has_body:
        return True
    room = MAX_BODY_BYTES

    def send(data: bytes) -> None:
        nonlocal room
        if capture and (room := room - len(data)) > 0:
            capture.reply.append(data)
            capture.reply_ns.append(monotonic_ns())
        if usage:
            data = usage.feed(data)
        caller.write(chunked(data) if in_chunks else data)

    caller.source = server
    server.pour(reply, send)
    if not await reply.is_whole:
        return False  # without the last chunk, it does not look whole to the caller either
    held = usage.held if usage else b""
    caller.write(chunked(held) + LAST_CHUNK if in_chunks else held)
    return True


def _refuse(caller: ProxyConnection, request: ProxiedMessage, status: HTTPStatus, reason: str) -> bool:
    body = dumps({"error": {"message": f"tracekit: {reason}", "type": "proxy"}})
    headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
    headers += _closing_notice(request)
    caller.write(head_bytes(b"HTTP/1.1 %d %b" % (status, status.phrase.encode()), headers) + body)
    return True


def _closing_notice(request: ProxiedMessage) -> Headers:
    """The header that tells a caller that this request is its connection's last, if it is."""
    is_last = not request.keeps_alive or request.is_http_1_0 or request.asks_for_websocket
    return [(b"Connection", b"close")] if is_last else []


def _end_to_end(message: ProxiedMessage) -> Headers:
    named = {name.strip() for name in message.by_name.get(b"connection", b"").lower().split(b",")}
    return _without(message.headers, *_HOP_BY_HOP, *named - {b"content-length"})


def _without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def _discard(_data: bytes) -> None:
    pass
