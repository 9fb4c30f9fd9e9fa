"""Follows the HTTP/1.1 of one connection through gaps: drops and counts what they spoil, and finds the next request."""

import re
from bisect import bisect_right

import httptools

from tracekit.link.capture import Capture
from tracekit.recorder.sniffer.calls import CallQueue
from tracekit.recorder.sniffer.exchanges import ExchangeReader
from tracekit.recorder.sniffer.frames import reverse, source_of
from tracekit.recorder.sniffer.losses import Loss

# JSON cannot hold a bare line break, so no prompt can pass for a request line.
_REQUEST_LINE = re.compile(rb"\APOST /|(?:POST|GET|HEAD|PUT|DELETE|OPTIONS|PATCH) [!-~]{1,2048} HTTP/1\.[01]\r\n")
_FIRST_BYTES_OF_REQUEST = re.compile(rb"[A-Z]{1,7}\Z|[A-Z]{3,7} (/|\Z)")
_LLM_REPLY = re.compile(rb"(?is)\AHTTP/1\.[01] .{0,2048}?content-type: *(application/json|text/event)|\ndata: ?\{")
_TLS_RECORD = re.compile(rb"\x16\x03[\x00-\x04]|\x17\x03\x03")
_HTTP2_PREFACE = b"PRI * HTTP/2"


class HttpConnection:
    def __init__(self, flow: bytes, calls: CallQueue) -> None:
        """`flow` is that of side 0."""
        self._flow, self._calls = flow, calls
        self._client: int | None = None  # which side that is
        self._reader: ExchangeReader | None = None  # None while it is not known where a message begins
        self._hung_up_ns: int | None = None
        self._is_fresh = True  # nothing has been said or missed
        self._is_over = False
        self._is_pipelined = False
        # Of the exchange that is passing unread:
        self._is_replying = False
        self._is_counted = False
        self._missed = Loss.UNDER_WAY_AT_START

    @property
    def is_busy(self) -> bool:
        return bool(self._reader and self._reader.open)

    @property
    def held_bytes(self) -> int:
        return self._reader.held_bytes if self._reader else 0

    def data(self, side: int, payload: bytes, at_ns: int) -> None:
        if (reader := self._reader) is None:
            self._look_for_request(side, payload, at_ns)
            return
        try:
            (reader.requests if side == self._client else reader.replies).feed(payload, at_ns)
        except httptools.HttpParserUpgrade as upgrade:
            self._follow_upgrade(reader, side, payload[upgrade.args[0] :], at_ns)
        except httptools.HttpParserError:
            self._lose_place(side, Loss.BAD_HTTP)

    def gap(self, side: int, size: int) -> None:
        self._is_fresh = False
        # One byte between requests is only a FIN, or the step back of a keep-alive probe.
        if (size > 1 or (size and self.is_busy)) and not self._is_over:
            self._lose_place(side, Loss.PACKETS)

    def end(self, side: int, at_ns: int, *, reset: bool, one_sided: bool) -> None:
        if one_sided:
            self.abandon(Loss.ONE_DIRECTION, at_ns)
        if side == self._client and self._hung_up_ns is None:
            self._hung_up_ns = at_ns
        if reset or side != self._client:  # a client may close only its own half, and still be reading
            self._finish_open(at_ns)
            self._is_over = reset or self._client is not None

    def shed(self) -> None:
        """Drops what is under way, to free its memory."""
        if self._reader and self._client is not None:
            is_replying = bool(self._reader.open) and self._reader.open[-1].is_sent
            self._lose_place(1 - self._client if is_replying else self._client, Loss.LIMIT)

    def abandon(self, loss: Loss, at_ns: int) -> None:
        """Nothing more will be read."""
        if loss is Loss.UNDER_WAY_AT_END and self._hung_up_ns is not None:
            self._finish_open(at_ns)
        for capture in self._take_unfinished():
            capture.end_ns = at_ns
            self._calls.drop(capture, loss)
        self._is_over = True

    def _finish_open(self, at_ns: int) -> None:
        for capture in self._take_unfinished():
            capture.end_ns = at_ns
            if self._hung_up_ns is not None:
                # What the server wrote before it noticed never reached the caller.
                heard = bisect_right(capture.reply_ns, self._hung_up_ns)
                del capture.reply[heard:], capture.reply_ns[heard:]
                capture.end_ns, capture.hung_up = self._hung_up_ns, True
            if capture.upload_end_ns is None:
                self._calls.drop(capture, Loss.NEVER_SENT)
            else:
                self._calls.finish(capture)

    def _take_unfinished(self) -> list[Capture]:
        reader, self._reader = self._reader, None
        return reader.take_unfinished() if reader else []

    def _follow_upgrade(self, reader: ExchangeReader, side: int, rest: bytes, at_ns: int) -> None:
        if side != self._client:
            self._stop_reading(Loss.HTTP2 if reader.replies.headers.get("upgrade") == "h2c" else Loss.WEBSOCKET)
            return
        try:
            reader.resume_request()
            reader.requests.feed(rest, at_ns)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._lose_place(side, Loss.BAD_HTTP)

    def _stop_reading(self, loss: Loss) -> None:
        for capture in self._take_unfinished():
            self._calls.drop(capture, None)
        self._calls.count(loss)
        self._is_over = True

    def _lose_place(self, side: int, loss: Loss) -> None:
        """Drops what is under way. An exchange is counted once, however many of its packets are missing."""
        if reader := self._reader:
            self._is_counted = bool(reader.open)
            self._is_replying = not reader.open or reader.open[-1].is_sent
            self._is_pipelined = reader.is_pipelined
        for capture in self._take_unfinished():
            self._calls.drop(capture, loss)
        self._missed = loss
        self._note_speaker(side)
        if side == self._client and not self._is_counted:
            self._is_counted = True
            self._calls.count(loss)

    def _note_speaker(self, side: int) -> None:
        """An exchange begins when the client speaks after the server."""
        if side == self._client and self._is_replying:
            self._is_counted = False
        self._is_replying = side != self._client

    def _look_for_request(self, side: int, payload: bytes, at_ns: int) -> None:
        if self._is_over:
            return
        is_fresh, self._is_fresh = self._is_fresh, False
        if self._client is None and _TLS_RECORD.match(payload):
            self._stop_reading(Loss.TLS)
        elif self._client is None and payload.startswith(_HTTP2_PREFACE):
            self._stop_reading(Loss.HTTP2)
        elif self._client in (None, side) and (start := _request_start(payload, is_fresh=is_fresh)) is not None:
            self._find_place(side, payload[start:], at_ns)
        else:
            self._pass_over(side, payload, at_ns)

    def _pass_over(self, side: int, payload: bytes, at_ns: int) -> None:
        if side != self._client and not self._is_counted and _LLM_REPLY.search(payload):
            self._client, self._is_counted = 1 - side, True
            self._calls.count(self._missed)
        self._note_speaker(side)
        if self._is_counted and self._is_replying and self._missed is Loss.UNDER_WAY_AT_START:
            self._calls.whole_from_ns = max(self._calls.whole_from_ns, at_ns)

    def _find_place(self, client: int, payload: bytes, at_ns: int) -> None:
        self._is_pipelined |= self._is_counted and not self._is_replying
        if self._is_pipelined:  # which reply is whose can no longer be told
            self._calls.count(self._missed, len(_REQUEST_LINE.findall(payload)))
            return
        flows = (self._flow, reverse(self._flow))
        self._client = client
        self._reader = ExchangeReader(self._calls, source_of(flows[client]), f"http://{source_of(flows[1 - client])}")
        self.data(client, payload, at_ns)


def _request_start(payload: bytes, *, is_fresh: bool) -> int | None:
    """Other bytes can come first, such as the end of a lost request or a load balancer's PROXY line."""
    if is_fresh and _FIRST_BYTES_OF_REQUEST.match(payload):
        return 0
    line = _REQUEST_LINE.search(payload)
    return line.start() if line else None
