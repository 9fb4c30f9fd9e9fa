"""HTTP/1.1 over one transport. This is the hot path: `_read` runs once for every chunk."""

import socket
import struct
from collections.abc import Generator
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

import httptools

from tracekit.limits import MAX_BODY_BYTES
from tracekit.replayer.exchange import HUNG_UP, Exchange, Fault
from tracekit.replayer.poller import READ, WRITE, Lane
from tracekit.replayer.schedule import NEVER
from tracekit.replayer.transport import Transport, fault_of
from tracekit.units import MS, SECOND
from tracekit.wire.body import BodyReader
from tracekit.wire.reply import OUTPUT_KINDS, Chunk
from tracekit.wire.sse import EventTooLargeError

if TYPE_CHECKING:
    from tracekit.replayer.pool import Pool

_READ_BYTES = 1 << 16
_MAX_HEAD_BYTES = 1 << 20
_LAST_FEW = 3  # tokens from the end, at which a stream becomes urgent again
_BLIND_NS = MS  # bytes that may have lain unread for longer than this have a time in doubt
_TIMESPEC = struct.Struct("qq")
_STAMP_SPACE = socket.CMSG_SPACE(_TIMESPEC.size)
_unpack_stamp = _TIMESPEC.unpack


class Connection:
    def __init__(self, pool: "Pool") -> None:
        """Starts connecting. Raises OSError."""
        self.exchange: Exchange | None = None
        self.replies = 0
        self.reply_is_whole = self.keep_alive = self.streamed = self.closed = False
        self._pool, self._poller, self._clock = pool, pool.poller, pool.poller.clock
        self._transport = Transport(pool.endpoint)
        self._receive, self._fd = self._transport.socket.recvmsg, self._transport.socket.fileno()
        self._opening: Generator[None, None, None] | None = self._transport.open()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self._lane, self._events = self._poller.urgent, READ | WRITE
        self._status: int | None = None
        self._encoding = b""
        self._opened_ns = self._earliest_ns = self._read_ns = self._clock.now()
        self._bytes = self._segments = 0
        self._milestone = NEVER  # the count of output at which this stream's priority is looked at again
        self._poller.handlers[self._fd] = self
        self._lane.epoll.register(self._fd, READ | WRITE)

    def send(self, exchange: Exchange) -> None:
        """Send now, or as soon as the connection is open."""
        self.exchange = exchange
        if self._opening:
            return
        self.reply_is_whole, self._status, self._encoding, self._bytes, self._milestone = False, None, b"", 0, 1
        self._transport.queue(exchange.request.data)
        exchange.request = exchange.request._replace(data=b"")
        exchange.sent_ns = self._earliest_ns = self._read_ns = self._clock.now()
        self._write()

    def on_ready(self, events: int) -> None:
        if self._opening:
            self._keep_opening(self._opening)
            return
        if events != WRITE:
            self._read()
        if events & WRITE and not self.closed:
            self._write()

    def is_still_open(self) -> bool:
        """Whether an idle connection has not been closed by the server since the last poll."""
        self._read()
        return not self.closed

    def close(self) -> None:
        if not self.closed:
            self.abort(("closed", "the connection was closed"))

    def abort(self, fault: Fault, at_ns: int | None = None, *, by_client: bool = True) -> None:
        """Close, and end the exchange if there is one."""
        self.closed = True
        self._lane.epoll.unregister(self._fd)
        del self._poller.handlers[self._fd]
        self._transport.socket.close()
        self._parser = self._opening = None  # the collector is off, so the cycle is broken by hand
        if exchange := self.exchange:
            self.exchange, now_ns = None, self._clock.now()
            exchange.end(now_ns if at_ns is None else at_ns, now_ns, fault, by_client=by_client)
            self._pool.ended(exchange)
        self._pool.lost(self, by_server=not by_client)

    def on_message_begin(self) -> None:
        self.reply_is_whole = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-encoding" and value.lower() != b"identity":
            self._encoding = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status = status

    def on_message_complete(self) -> None:
        self.reply_is_whole, self.keep_alive = self._status is not None, self._parser.should_keep_alive()

    def _watch(self, lane: Lane, events: int) -> None:
        if lane is not self._lane:
            self._lane.epoll.unregister(self._fd)
            lane.epoll.register(self._fd, events)
        elif events != self._events:
            lane.epoll.modify(self._fd, events)
        self._lane, self._events = lane, events

    def _keep_opening(self, opening: Generator[None, None, None]) -> None:
        try:
            is_open = next(opening, True)
        except OSError as error:
            self.abort(fault_of(error, "connect"), by_client=False)
            return
        self._watch(self._lane, READ)
        if is_open:
            self._opening = None
            if self.exchange:
                self.send(self.exchange)
            else:
                self._pool.opened(self)

    def _write(self) -> None:
        try:
            is_written = self._transport.flush()
        except OSError:  # the read that follows says why, or finds the server's answer
            self._watch(self._lane, READ)
            return
        if is_written and self.exchange and self.exchange.upload_end_ns is None:
            self.exchange.upload_end_ns = self._clock.now()
        self._watch(self._lane, READ if is_written else READ | WRITE)

    def _read(self) -> None:
        clock, tls_ended = self._clock, False
        try:
            data, ancillary, _, _ = self._receive(_READ_BYTES, _STAMP_SPACE)
            read_ns = monotonic_ns() - clock.zero_ns
            if not data:
                self._lost(ConnectionError("the server closed the connection"), "closed")
                return
            self._segments += 1
            if self._transport.tls:
                data, tls_ended = self._transport.decrypt(data)
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error, "reset")
            return
        if data:
            if ancillary:
                seconds, nanoseconds = _unpack_stamp(ancillary[0][2])
                self._take(data, seconds * SECOND + nanoseconds - clock.wall_zero_ns, read_ns)
            else:
                self._pool.kernel_stamps &= self.exchange is None
                self._take(data, NEVER, read_ns)
        if tls_ended and not self.closed:
            self._lost(ConnectionError("the server closed the connection"), "closed")

    def _lost(self, error: OSError, kind: str) -> None:
        stale = self.replies and not self._bytes
        self.abort(fault_of(error, "stale_connection" if stale else kind), by_client=False)

    def _take(self, data: bytes, at_ns: int, read_ns: int) -> None:
        exchange, pieces = self.exchange, self._pieces
        if exchange is None and (self.reply_is_whole or not self.replies):
            self.abort(("early_reply", "the server spoke before it was asked"), by_client=False)
            return
        broken = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            broken, self.keep_alive = ("bad_http", f"{error}: {data[:80]!r}"), False
        if exchange is None:  # the reply's last event has been seen, and these are the bytes that close it
            pieces.clear()
            if broken:
                self.abort(broken)
            elif self.reply_is_whole:
                self._pool.freed(self)
            return

        # A stamp is of no use if there is none, or if the wall clock has stepped since it may have been made.
        stamped = self._earliest_ns <= at_ns <= read_ns and self._lane.quiet_ns > self._clock.stepped_ns
        if not stamped:
            if (
                not self._bytes
                and self._opened_ns <= at_ns < self._earliest_ns
                and self._clock.stepped_ns < self._opened_ns
            ):
                self.abort(("early_reply", "the server answered before it was asked"))
                return
            at_ns = read_ns
        self._bytes += len(data)
        body = exchange.body or self._begin_body(exchange, at_ns)
        if body is None:
            if not self.closed and (broken or self._bytes > _MAX_HEAD_BYTES):
                self.abort(broken or ("bad_http", "the reply's headers never end"), at_ns)
            return
        try:
            chunks = body.feed(pieces[0] if len(pieces) == 1 else b"".join(pieces))
        except EventTooLargeError as error:
            self.abort(("too_large", str(error)), at_ns)
            return
        pieces.clear()
        reply = body.reply
        if len(chunks) == 1 and stamped:
            exchange.take(chunks[0], at_ns, read_ns, False)
        else:
            self._take_several(exchange, chunks, at_ns, read_ns, stamped)
        self._earliest_ns, self._read_ns = at_ns, read_ns

        if reply.done or self.reply_is_whole:
            self._finish(exchange, at_ns, read_ns, broken)
        elif broken or self._bytes > MAX_BODY_BYTES:
            self.abort(broken or ("too_large", f"the reply is larger than {MAX_BODY_BYTES >> 20} MB"), at_ns)
        elif (progress := reply.output_tokens or reply.output_chunks) >= self._milestone and reply.output_chunks:
            self._pass_milestone(exchange, progress)

    def _begin_body(self, exchange: Exchange, at_ns: int) -> BodyReader | None:
        if self._status is None:
            return None
        exchange.http_status = self._status
        if self._encoding and self._status < 300:
            said = f"the reply is compressed ({self._encoding[:40].decode(errors='replace')}), which hides its timing"
            self.abort(("compressed", said), at_ns)
            return None
        exchange.body = BodyReader(exchange.request.api, self._status)
        return exchange.body

    def _take_several(self, exchange: Exchange, chunks: list[Chunk], at_ns: int, read_ns: int, stamped: bool) -> None:
        """Only a read's last bytes have their true time. The others' is in doubt if they came apart, and unwatched."""
        segments = self._transport.segments_received()
        came_apart = segments is None or segments > self._segments
        self._segments = segments or 0
        blind_ns = at_ns - max(self._lane.quiet_ns, self._read_ns)
        # Servers write a last token and its ending microseconds apart, and 2% of the decode time moves TPOT by 2%.
        before_ending_ns = max(5 * _BLIND_NS, (at_ns - (exchange.first_token_ns or at_ns)) // 50)
        last_output = next((chunk for chunk in reversed(chunks) if chunk[0] in OUTPUT_KINDS), None)
        for chunk in chunks:
            is_bound = not stamped or (came_apart and chunk is not chunks[-1])
            allowed_ns = before_ending_ns if chunk is last_output and stamped else _BLIND_NS
            exchange.take(chunk, at_ns, read_ns, is_bound and blind_ns > allowed_ns)

    def _pass_milestone(self, exchange: Exchange, progress: int) -> None:
        request = exchange.request
        if self._milestone == 1:
            self._pool.first_token(exchange)
        if request.hang_up_tokens and progress >= request.hang_up_tokens:
            self.abort(HUNG_UP)
            return
        near_end = (request.hang_up_tokens or request.asked_tokens or NEVER) - _LAST_FEW
        if progress + _LAST_FEW < near_end:
            self._milestone = near_end
            self._watch(self._poller.bulk, self._events)
        else:
            self._milestone = request.hang_up_tokens or NEVER
            self._watch(self._poller.urgent, self._events)

    def _finish(self, exchange: Exchange, at_ns: int, read_ns: int, broken: Fault | None) -> None:
        self.exchange = None
        self.replies += 1
        self.streamed = bool(exchange.body and exchange.body.streamed)
        exchange.end(at_ns, read_ns, None)
        self._pool.ended(exchange)
        if broken or exchange.upload_end_ns is None:
            self.close()
        else:
            self._watch(self._poller.urgent, READ)
            self._pool.freed(self)
