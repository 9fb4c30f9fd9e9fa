"""One HTTP/1.1 connection of the proxy, to a caller or to the upstream. httptools does the parsing.

Heads are awaited, but a body goes to a plain function as it is read. Waking a task for each chunk of a stream, as an
HTTP framework does, costs more than all the rest of the proxy's work: benchmarks/recorder.py has the figures.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, cast

import httptools

Headers = list[tuple[bytes, bytes]]
Sink = Callable[[bytes], object]

LAST_CHUNK = b"0\r\n\r\n"

_LONGEST_HEAD_BYTES = 1 << 20
_MOST_HELD_BYTES = 1 << 20  # of a body that has nowhere to go yet; then the sender must wait


def head_bytes(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first_line, *(b"%b: %b" % header for header in headers), b"", b""])


def chunked(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


class ProxiedMessage:
    """A request or a reply, whose body may still be arriving."""

    def __init__(self) -> None:
        self.method = self.target = self.reason = b""
        self.status = 0
        self.is_http_1_0 = self.keeps_alive = False
        self.headers: Headers = []
        self.by_name: dict[bytes, bytes] = {}  # with names in lower case
        self.held = bytearray()
        self.sink: Sink = self.held.extend
        self.is_whole: asyncio.Future[bool] = asyncio.get_running_loop().create_future()  # False if it broke off

    @property
    def length(self) -> int | None:
        stated = self.by_name.get(b"content-length")
        return None if stated is None else int(stated)

    @property
    def is_chunked(self) -> bool:
        return b"chunked" in self.by_name.get(b"transfer-encoding", b"").lower()

    @property
    def asks_for_websocket(self) -> bool:
        return self.by_name.get(b"upgrade", b"").lower() == b"websocket"

    def end(self, *, whole: bool) -> None:
        if not self.is_whole.done():
            self.is_whole.set_result(whole)


class ProxyConnection(asyncio.Protocol):
    """Reads replies, or with `serve` requests. `serve` then runs until the connection is lost."""

    def __init__(self, serve: Callable[["ProxyConnection"], "asyncio.Task[None]"] | None = None) -> None:
        self.source: ProxyConnection | None = (
            None  # what is written here comes from there, so that waits when this must
        )
        self._serve = serve
        self._task: asyncio.Task[None] | None = None
        self._messages: asyncio.Queue[ProxiedMessage | None] = asyncio.Queue()
        self._opening = ProxiedMessage()  # the one whose head is being read
        self._current: ProxiedMessage | None = None  # the one whose body is
        self._head_size = 0
        self._is_tunnel = False
        self._pieces: list[bytes] = []  # of the body, in the read being parsed
        self.on_body = self._pieces.append
        self._parser = self._new_parser()

    async def next_message(self) -> ProxiedMessage | None:
        """As soon as its head has come. None if the connection has ended or does not speak HTTP."""
        return await self._messages.get()

    def pour(self, message: ProxiedMessage, sink: Sink) -> None:
        """Gives the body to `sink`: what has come so far, and from now on each read."""
        self.resume_reading()
        message.sink = sink
        if message.held:
            sink(bytes(message.held))
            message.held.clear()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def pause_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    @property
    def is_idle(self) -> bool:
        return not self.transport.is_closing() and self._messages.empty() and not self._current

    # asyncio calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._serve:
            self._task = self._serve(self)

    def data_received(self, data: bytes) -> None:
        if self._is_tunnel:
            self._pieces.append(data)
        else:
            self._parse(data)
        self._deliver()

    def connection_lost(self, error: Exception | None) -> None:
        if message := self._current:
            ends_by_closing = message.length is None and not message.is_chunked
            message.end(whole=ends_by_closing and error is None)
        self._messages.put_nowait(None)
        if self._task:
            self._task.cancel()

    def pause_writing(self) -> None:
        if self.source:
            self.source.pause_reading()

    def resume_writing(self) -> None:
        if self.source:
            self.source.resume_reading()

    # httptools calls these, and `on_body`.

    def on_message_begin(self) -> None:
        self._opening = ProxiedMessage()

    def on_url(self, piece: bytes) -> None:
        self._opening.target += piece

    def on_status(self, piece: bytes) -> None:
        self._opening.reason += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._current:  # otherwise it is a trailer
            self._opening.headers.append((name, value))
            self._opening.by_name[name.lower()] = value

    def on_headers_complete(self) -> None:
        message, parser = self._opening, self._parser
        if self._serve:
            message.method = parser.get_method()
        else:
            message.status = parser.get_status_code()
        message.is_http_1_0 = parser.get_http_version() == "1.0"
        message.keeps_alive = parser.should_keep_alive()
        self._head_size = 0
        if not parser.should_upgrade():
            self._begin_body()

    def on_message_complete(self) -> None:
        self._deliver()
        if self._current:
            self._current.end(whole=True)
        self._current = None

    def _new_parser(self) -> Any:
        return (httptools.HttpRequestParser if self._serve else httptools.HttpResponseParser)(self)

    def _parse(self, data: bytes) -> None:
        if not self._current:
            self._head_size += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse()
        if self._head_size > _LONGEST_HEAD_BYTES:
            self._refuse()

    def _begin_body(self) -> None:
        self._current = self._opening
        self._messages.put_nowait(self._opening)

    def _deliver(self) -> None:
        if self._pieces and (message := self._current):
            message.sink(b"".join(self._pieces))
            self._pieces.clear()
            if len(message.held) > _MOST_HELD_BYTES:
                self.pause_reading()

    def _upgrade(self, rest: bytes) -> None:
        message = self._opening
        if message.asks_for_websocket:  # all that follows counts as its body
            self._is_tunnel = True
            self._begin_body()
            self._pieces.append(rest)
        elif self._serve and b"upgrade" in message.by_name:
            # Java's client offers HTTP/2 with each request, and the parser then skips the body. So decline, and reread.
            headers = [(name, value) for name, value in message.headers if name.lower() != b"upgrade"]
            self._parser = self._new_parser()
            self._parse(head_bytes(b"%b %b HTTP/1.1" % (message.method, message.target), headers) + rest)
        else:
            self._refuse()

    def _refuse(self) -> None:
        self._deliver()
        if self._current:
            self._current.end(whole=False)
        elif self._serve:
            self.write(head_bytes(b"HTTP/1.1 400 Bad Request", [(b"Content-Length", b"0"), (b"Connection", b"close")]))
        self.transport.close()
