"""The reverse proxy. It parses no body, so that recording cannot slow or break the traffic."""

import asyncio
import itertools
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from tracekit.common.jsonio import storable
from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.common.units import MS
from tracekit.link.capture import Capture
from tracekit.recorder.usage import UsageFilter, asking_for_usage
from tracekit.recorder.websocket import relay_websocket
from tracekit.wire.apis import api_at
from tracekit.wire.urls import Url, basic_credentials

_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "proxy-authorization", "proxy-authenticate", "te"}
_HOP_BY_HOP |= {"trailer", "transfer-encoding", "upgrade", "host", "expect"}
_ADDED_BY_CLIENT = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")
_ADDED_BY_SERVER = ("Server", "Date", "Content-Type")
_HEADER_LIMITS: dict[str, Any] = {"max_line_size": 1 << 18, "max_field_size": 1 << 18, "max_headers": 1024}
_READ_WHOLE_BYTES = 1 << 20
_STALE_WITHIN_NS = 250 * MS
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class _Relayed(web.StreamResponse):
    absent: tuple[str, ...] = ()


class Proxy:
    def __init__(
        self, upstream: Url, on_capture: Callable[[Capture], None], *, under_base: bool, add_usage: bool
    ) -> None:
        """With `under_base`, the upstream was given with its /v1, so /chat/completions belongs under that too."""
        self._upstream, self._on_capture = upstream, on_capture
        self._under_base, self._add_usage = under_base, add_usage
        self._numbers = itertools.count()
        self.recording = True
        self.in_flight = 0  # of the requests being recorded
        self.resent = 0
        self.problem = ""

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        # Servers close idle connections after 5 s, so ours must go first.
        self._client = _client(aiohttp.TCPConnector(limit=0, keepalive_timeout=4), tracing)
        self._fresh_client = _client(aiohttp.TCPConnector(limit=0, force_close=True))
        app = web.Application(client_max_size=0)
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        app.on_response_prepare.append(_drop_added_headers)
        silent = logging.Logger("silent", logging.CRITICAL + 1)  # a malformed request's text can hold a key
        options = {"auto_decompress": False, "access_log": None, "logger": silent, **_HEADER_LIMITS}
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05, **options)
        async with self._client, self._fresh_client:
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=4096).start()
                yield
            finally:
                await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        api = api_at(request.path) if request.method == "POST" and self.recording else None
        if api is None:
            return await self._relay(request, None)
        capture = Capture(api.name, monotonic_ns(), number=next(self._numbers))
        self.in_flight += 1
        try:
            return await self._relay(request, capture)
        except asyncio.CancelledError:
            capture.hung_up = True
            raise
        finally:
            self.in_flight -= 1
            capture.end_ns, capture.connection = monotonic_ns(), str(request.protocol.peername)
            capture.headers = {name.lower(): storable(value) for name, value in request.headers.items()}
            self._on_capture(capture)

    async def _relay(self, request: web.Request, capture: Capture | None) -> web.StreamResponse:
        url, headers, usage = self._target(request), _end_to_end(request.headers), None
        if self._upstream.userinfo:
            headers.setdefault("Authorization", basic_credentials(self._upstream.userinfo))
        may_ask = self._add_usage and capture and capture.api in ("chat", "completions")
        body: bytes | AsyncIterator[bytes] | None = None
        try:
            if request.headers.get("Upgrade", "").lower() == "websocket":
                self.problem = "A WebSocket passed through. Calls inside one are not recorded."
                return await relay_websocket(request, self._fresh_client, url, headers)
            if 0 < (request.content_length or 0) <= (MAX_BODY_BYTES if may_ask else _READ_WHOLE_BYTES):
                body = await request.content.read()
                if capture:
                    capture.body = [body]
                if may_ask and (asking := asking_for_usage(body)):
                    body, usage = asking, UsageFilter()
                    headers.update({"Content-Length": str(len(body)), "Accept-Encoding": "identity"})
            elif request.body_exists:
                body = _upload(request, capture)
            answer = await self._send(request.method, url, headers, body)
        except (*_BROKEN, ValueError) as error:
            self.problem = f"{self._upstream.origin} gave no answer: {_reason(error)}."
            return web.json_response({"error": {"message": f"tracekit: {self.problem}", "type": "proxy"}}, status=502)
        try:
            return await _pass_on(request, answer, capture, usage)
        finally:
            answer.close()  # which stops the upstream's work, unless it has ended

    async def _send(self, method: str, url: URL, headers: CIMultiDict[str], body: Any) -> aiohttp.ClientResponse:
        """A kept connection that the upstream was just closing is the proxy's fault, so that request goes again."""
        attempt, sent_ns = {"reused": False}, monotonic_ns()
        options = {"headers": headers, "data": body, "allow_redirects": False}
        try:
            return await self._client.request(method, url, trace_request_ctx=attempt, **options)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            if not (attempt["reused"] and isinstance(body, bytes)) or monotonic_ns() - sent_ns > _STALE_WITHIN_NS:
                raise
        self.resent += 1
        return await self._fresh_client.request(method, url, **options)

    def _target(self, request: web.Request) -> URL:
        """Only the path and the query are the caller's to choose."""
        upstream, path = self._upstream, request.rel_url.raw_path
        api = api_at(path)
        if path == "/v1" or path.startswith("/v1/"):
            path = upstream.base + path.removeprefix("/v1")
        elif self._under_base and (path in ("/models", "/embeddings") or (api and api.path == f"/v1{path}")):
            path = upstream.base + path
        else:
            path = upstream.root + path
        query = "&".join(filter(None, [request.rel_url.raw_query_string, upstream.query]))
        return URL.build(
            scheme=upstream.scheme, authority=upstream.authority, path=path, query_string=query, encoded=True
        )


def _client(connector: aiohttp.TCPConnector, *tracing: aiohttp.TraceConfig) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(sock_connect=30),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=_ADDED_BY_CLIENT,
        trace_configs=list(tracing),
        **_HEADER_LIMITS,
    )


async def _pass_on(
    request: web.Request, answer: aiohttp.ClientResponse, capture: Capture | None, usage: UsageFilter | None
) -> web.StreamResponse:
    response = _Relayed(status=answer.status, reason=answer.reason, headers=_end_to_end(answer.headers))
    response.absent = tuple(name for name in _ADDED_BY_SERVER if name not in answer.headers)
    encoding, room = answer.headers.get("Content-Encoding", ""), MAX_BODY_BYTES
    if usage := usage if answer.status == 200 and encoding in ("", "identity") else None:
        response.headers.popall("Content-Length", None)
    if capture:
        capture.http_status, capture.reply_encoding = answer.status, storable(encoding)
    try:
        await response.prepare(request)
        while data := await _next_piece(answer.content):
            if capture and (room := room - len(data)) > 0:
                capture.reply.append(data)
                capture.reply_ns.append(monotonic_ns())
            await response.write(usage.feed(data) if usage else data)
        await response.write_eof(usage.held if usage else b"")
    except (*_BROKEN, ValueError):
        if request.transport and not request.transport.is_closing():
            request.transport.close()  # a reply that broke off must not look whole
        elif capture:
            capture.hung_up = True
    return response


async def _next_piece(content: aiohttp.StreamReader) -> bytes:
    """aiohttp reports a broken connection ahead of the bytes that came before it, which the caller is owed."""
    try:
        return await content.readany()
    except _BROKEN:
        if data := content._read_nowait(-1):
            return data
        raise


async def _upload(request: web.Request, capture: Capture | None) -> AsyncIterator[bytes]:
    room = MAX_BODY_BYTES
    async for data in request.content.iter_any():
        if capture and (room := room - len(data)) >= 0:
            capture.body.append(data)
        yield data


def _end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    dropped = _HOP_BY_HOP | {name.strip() for name in headers.get("Connection", "").lower().split(",")}
    return CIMultiDict([(name, value) for name, value in headers.items() if name.lower() not in dropped])


def _reason(error: Exception) -> str:
    """Never the error's own text, which can hold the URL with its query."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; SSL_CERT_FILE names a private authority"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "no such host"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__


async def _note_reuse(_session: object, context: SimpleNamespace, _params: object) -> None:
    context.trace_request_ctx["reused"] = True


async def _drop_added_headers(_request: web.Request, response: web.StreamResponse) -> None:
    for name in response.absent if isinstance(response, _Relayed) else ():
        response.headers.popall(name, None)
