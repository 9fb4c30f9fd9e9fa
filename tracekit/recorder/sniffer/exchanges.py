"""Pairs the requests and replies of an unbroken HTTP/1.1 conversation, and fills a capture for each LLM call."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httptools

from tracekit.link.capture import Capture
from tracekit.recorder.sniffer.calls import CallQueue, size_of

_MAX_HEAD_BYTES = 1 << 20
_MAX_PIPELINED = 256
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class MessageReader:
    """One direction's parser, and what it has read of the message under way. httptools calls the `on_` methods."""

    def __init__(self, parser_type: Any, on_head: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.url = b""
        self.headers: dict[str, str] = {}
        self.keeps_body = False
        self.start_ns = self.at_ns = 0
        self._pieces: list[bytes] = []
        self._pieces_ns: list[int] = []
        self._bytes_without_body = 0
        self._is_in_body = False
        self._on_head = on_head
        self.on_body, self.on_message_complete = self._pieces.append, on_end
        self.parser = parser_type(self)

    def feed(self, payload: bytes, at_ns: int) -> None:
        """Raises httptools' errors."""
        self.at_ns = at_ns
        self.parser.feed_data(payload)
        new_pieces = len(self._pieces) - len(self._pieces_ns)
        if not new_pieces:
            self._bytes_without_body += len(payload)
            if self._bytes_without_body > _MAX_HEAD_BYTES:
                raise httptools.HttpParserError("the headers never end")
        elif self.keeps_body:
            self._pieces_ns += [at_ns] * new_pieces
        else:
            self._pieces.clear()

    def take_body(self) -> tuple[list[bytes], list[int]]:
        """The pieces that have come, and when each did."""
        pieces, times = self._pieces.copy(), self._pieces_ns
        times += [self.at_ns] * (len(pieces) - len(times))
        self._pieces.clear()
        self._pieces_ns, self.keeps_body = [], False
        return pieces, times

    @property
    def held_bytes(self) -> int:
        return self._bytes_without_body + size_of(self._pieces)

    def on_message_begin(self) -> None:
        self.url, self.headers, self.start_ns = b"", {}, self.at_ns
        self._is_in_body, self._bytes_without_body = False, 0

    def on_url(self, piece: bytes) -> None:
        self.url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._is_in_body:  # else it is a trailer
            self.headers[name.decode(errors="replace").lower()] = value.decode(errors="replace").strip()

    def on_headers_complete(self) -> None:
        self._is_in_body = True
        self._on_head()


@dataclass(slots=True)
class _OpenRequest:
    capture: Capture | None  # None if it is not to be recorded
    is_head: bool
    is_sent: bool = False
    is_answered: bool = False


class ExchangeReader:
    def __init__(self, calls: CallQueue, client: str, server: str) -> None:
        self._calls, self._client, self._server = calls, client, server
        self.requests, self.replies = self._request_reader(), self._reply_reader()
        self.open: deque[_OpenRequest] = deque()
        self.is_pipelined = False
        self._answering: _OpenRequest | None = None
        self._is_resuming = False

    @property
    def held_bytes(self) -> int:
        bodies = sum(size_of(one.capture.body) + size_of(one.capture.reply) for one in self.open if one.capture)
        return bodies + self.requests.held_bytes + self.replies.held_bytes

    def resume_request(self) -> None:
        """httptools stops at the body of a request that offers an upgrade, as Java's clients do with every POST.

        A new parser is brought to that place by a head without the offer.
        """
        stopped, self.requests, self._is_resuming = self.requests, self._request_reader(), True
        framing = "".join(
            f"{name}: {stopped.headers[name]}\r\n" for name in _FRAMING_HEADERS if name in stopped.headers
        )
        self.requests.feed(f"POST / HTTP/1.1\r\n{framing}\r\n".encode(), stopped.at_ns)

    def take_unfinished(self) -> list[Capture]:
        """The open captures, with as much of their replies as has come. Nothing can be read after this."""
        if self._answering and (capture := self._answering.capture):
            capture.reply, capture.reply_ns = self.replies.take_body()
        return [request.capture for request in self.open if request.capture]

    def _request_reader(self) -> MessageReader:
        return MessageReader(httptools.HttpRequestParser, self._on_request_head, self._on_request_end)

    def _reply_reader(self) -> MessageReader:
        return MessageReader(httptools.HttpResponseParser, self._on_reply_head, self._on_reply_end)

    def _on_request_head(self) -> None:
        message = self.requests
        if self._is_resuming:
            self._is_resuming = False
        elif len(self.open) >= _MAX_PIPELINED:
            raise httptools.HttpParserError("too many requests wait for a reply")
        else:
            method = message.parser.get_method()
            capture = self._calls.begin(message.url, message.start_ns) if method == b"POST" else None
            if capture:
                capture.headers, capture.connection, capture.server = message.headers, self._client, self._server
            self.is_pipelined |= bool(self.open)
            self.open.append(_OpenRequest(capture, is_head=method == b"HEAD"))
        message.keeps_body = self.open[-1].capture is not None

    def _on_request_end(self) -> None:
        if self.requests.parser.should_upgrade():
            return  # its body is still to come
        request, (body, _) = self.open[-1], self.requests.take_body()
        request.is_sent = True
        if request.capture:
            request.capture.body, request.capture.upload_end_ns = [b"".join(body)], self.requests.at_ns
        self._finish_whole()

    def _on_reply_head(self) -> None:
        message = self.replies
        if (status := message.parser.get_status_code()) < 200:  # such as 100 Continue, which the real reply follows
            return
        request = self._answering = next((one for one in self.open if not one.is_answered), None)
        if request and (capture := request.capture):
            capture.http_status, capture.reply_headers = status, message.headers
            capture.reply_encoding, message.keeps_body = message.headers.get("content-encoding", ""), True
        elif request and request.is_head:  # its parser would wait for the body that the headers describe
            self._on_reply_end()
            self.replies = self._reply_reader()

    def _on_reply_end(self) -> None:
        request, self._answering, (pieces, times) = self._answering, None, self.replies.take_body()
        if request:
            request.is_answered = True
            if capture := request.capture:
                capture.reply, capture.reply_ns, capture.end_ns = pieces, times, self.replies.at_ns
            self._finish_whole()

    def _finish_whole(self) -> None:
        """A server may refuse a request before it has all been sent, so either end can be the last."""
        while self.open and self.open[0].is_sent and self.open[0].is_answered:
            if capture := self.open.popleft().capture:
                self._calls.finish(capture)
