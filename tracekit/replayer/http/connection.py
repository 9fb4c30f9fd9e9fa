"""HTTP/1.1 over one transport. This is the hot path: `_read` runs once for every chunk."""

import socket
import struct
from collections.abc import Callable, Generator
from contextlib import suppress
from operator import le, sub
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

import httptools

from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.common.units import MS, SECOND, US
from tracekit.replayer.http.exchange import HUNG_UP, Exchange, Fault
from tracekit.replayer.http.poller import READ, WRITE, Lane
from tracekit.replayer.http.transport import Transport, fault_of
from tracekit.replayer.worker.schedule import NEVER
from tracekit.wire.body import BodyReader
from tracekit.wire.reply import Reply
from tracekit.wire.sse import EventTooLargeError

if TYPE_CHECKING:
    from tracekit.replayer.http.pool import Pool

_EVENT_END = b"}\n\n\r\n"  # of a JSON event that ends a chunk of HTTP
_MAX_HEAD_BYTES = 1 << 20
_MAX_REPLICA_BYTES = 200
_MOST_HELD = 64
_LAST_FEW = 3  # chunks from the end, at which a stream becomes urgent again
_HANDSHAKE_NS, _PATIENCE_NS = 1500 * US, 100 * MS  # a TLS handshake waits this long for such a gap between sends
_FULL_BYTES, _UNATTENDED_NS = 32 << 10, 20 * MS  # so much unread may have closed TCP's window; so long, it matters
_OLD_STAMP_NS = 250 * US
_TIMESPEC = struct.Struct("qq")
_STAMP_SPACE = socket.CMSG_SPACE(_TIMESPEC.size)
_unpack_stamp = _TIMESPEC.unpack


class Connection:
    __slots__ = (
        *("_buffers", "_bytes", "_clock", "_decrypt", "_earliest_ns", "_encoding", "_events"),
        *("_fd", "_has_output", "_held", "_is_tls", "_lane", "_may_hold", "_opened_ns"),
        *("_opening", "_parser", "_pieces", "_poller", "_pool", "_read_ns", "_receive"),
        *("_replica_header", "_segments", "_status", "_transport", "closed", "exchange", "keep_alive", "on_body"),
        *("replies", "reply_is_whole", "streamed"),
    )

    def __init__(self, pool: "Pool") -> None:
        """Starts connecting. Raises OSError."""
        self.exchange: Exchange | None = None
        self.replies = 0
        self.reply_is_whole = self.keep_alive = self.streamed = self.closed = False
        self._pool, self._poller, self._clock = pool, pool.poller, pool.poller.clock
        self._transport = Transport(pool.endpoint)
        self._receive, self._fd = self._transport.socket.recvmsg_into, self._transport.socket.fileno()
        self._opening: Generator[None, None, None] | None = self._transport.open()
        self._buffers = pool.poller.buffers
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self._lane, self._events = self._poller.urgent, READ | WRITE
        self._status: int | None = None
        self._encoding = b""
        self._replica_header = (pool.endpoint.replica_header or "").lower().encode()
        self._opened_ns = self._earliest_ns = self._read_ns = self._clock.now()
        self._bytes = self._segments = 0
        self._has_output, self._is_tls = False, pool.endpoint.url.scheme == "https"
        self._decrypt: Callable[[memoryview], tuple[bytes, bool]] | None = None
        self._held: list[Any] = []  # for each read not yet decoded: its bytes, at_ns, read_ns and blind_ns
        self._may_hold = 0
        self._poller.handlers[self._fd] = self
        self._lane.epoll.register(self._fd, READ | WRITE)

    def send(self, exchange: Exchange) -> None:
        """Send now, or as soon as the connection is open."""
        self.exchange = exchange
        if self._opening:
            return
        self.reply_is_whole, self._status, self._encoding, self._bytes, self._has_output = False, None, b"", 0, False
        self._transport.queue(exchange.request.head, exchange.request.body)
        exchange.request.body = b""
        exchange.sent_ns = self._earliest_ns = self._read_ns = self._clock.now()
        self._write()

    def on_ready(self, events: int) -> None:
        if self._opening:
            self._keep_opening(self._opening)
            return
        if events != WRITE:
            self._read()
        if events & WRITE and not self.closed:
            self._note_hold_up(self._clock.now())
            self._write()

    def is_still_open(self) -> bool:
        """Whether an idle connection has not been closed by the server since the last poll."""
        self._read()
        return not self.closed

    def close(self) -> None:
        self.abort(("closed", "the connection was closed"))

    def abort(self, fault: Fault, *, by_client: bool = True) -> None:
        """Close, and end the exchange if there is one."""
        self.catch_up()
        if self.closed:
            return
        self.closed = True
        self._lane.epoll.unregister(self._fd)
        del self._poller.handlers[self._fd]
        self._transport.socket.close()
        self._parser = self._opening = None  # the collector is off, so the cycle is broken by hand
        if exchange := self.exchange:
            self.exchange, now_ns = None, self._clock.now()
            exchange.end(now_ns, now_ns, fault, by_client=by_client)
            self._pool.ended(exchange)
        self._pool.lost(self, by_server=not by_client)

    def on_message_begin(self) -> None:
        self.reply_is_whole = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-encoding" and value.lower() != b"identity":
            self._encoding = value
        elif name == self._replica_header and self.exchange:
            self.exchange.replica = value[:_MAX_REPLICA_BYTES].decode(errors="replace")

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
        now_ns = self._clock.now()
        is_send_near = self._poller.next_send_ns < now_ns + _HANDSHAKE_NS
        if is_send_near and self._is_tls and not self.exchange and now_ns < self._opened_ns + _PATIENCE_NS:
            return
        try:
            is_open = next(opening, True)
        except OSError as error:
            self.abort(fault_of(error, "connect"), by_client=False)
            return
        self._watch(self._lane, READ)
        if is_open:
            self._opening = None
            self._decrypt = self._transport.decrypt if self._transport.tls else None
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
        try:
            size, ancillary, _, _ = self._receive(self._buffers, _STAMP_SPACE)
            read_ns = monotonic_ns() - self._clock.zero_ns
            data, is_over = (
                self._decrypt(self._buffers[0][:size])
                if self._decrypt and size
                else (self._buffers[0][:size].tobytes(), not size)
            )
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error, "reset")
            return
        self._segments += 1
        # A stamp is of no use if the wall clock has stepped since it may have been made.
        if ancillary and self._lane.quiet_ns > self._clock.stepped_ns:
            seconds, nanoseconds = _unpack_stamp(ancillary[0][2])
            at_ns = seconds * SECOND + nanoseconds - self._clock.wall_zero_ns
        else:
            at_ns = NEVER
            self._pool.kernel_stamps &= bool(ancillary) or not (data and self.exchange)
        if data:
            is_one_event = data.find(b"\n\n") == len(data) - 4
            blind_ns = 0 if is_one_event and at_ns <= read_ns else self._blind_ns(at_ns, read_ns, size)
            self._read_ns = read_ns
            self._may_hold -= 1 if is_one_event else data.count(b"\n\n")
            # Events in mid-stream have their times already, and cost less decoded together when reading allows.
            if self._may_hold >= 0 and data[-5:] == _EVENT_END:
                if not self._held:
                    self._pool.holding.append((read_ns, self))
                self._held += (data, at_ns, read_ns, blind_ns)
            else:
                self.catch_up()
                self._held += (data, at_ns, read_ns, blind_ns)
                self.catch_up()
        if is_over:
            self._lost(ConnectionError("the server closed the connection"), "closed")

    def _lost(self, error: OSError, kind: str) -> None:
        stale = self.replies and not self._bytes
        self.abort(fault_of(error, "stale_connection" if stale else kind), by_client=False)

    def catch_up(self) -> None:
        """Decode all that has been read."""
        reads, self._held, self._may_hold = self._held, [], 0
        if not reads or self.closed:
            return
        # A step back in the midst of a round, before it could be followed, makes a new stamp look old.
        if reads[2] < self._clock.stepped_ns or (reads[-2] - reads[-3] > _OLD_STAMP_NS and self._clock.has_stepped()):
            reads[3::4] = map(max, reads[3::4], map(sub, reads[2::4], reads[1::4]))
            reads[1::4] = [NEVER] * (len(reads) // 4)
        try:
            if self.exchange:
                self._take(self.exchange, reads)
            elif self.reply_is_whole or not self.replies:
                self.abort(("early_reply", "the server spoke before it was asked"), by_client=False)
            else:  # the reply's last event has been seen, and these are the bytes that close it
                self._parsed(reads[::4])
                if self.reply_is_whole:
                    self._pool.freed(self)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._salvage(reads)
            self.abort(("bad_http", f"{error}: {reads[-4][:80]!r}"))
        except EventTooLargeError as error:
            self.abort(("too_large", str(error)))

    def _salvage(self, reads: list[Any]) -> None:
        """Log the events that came before the fault. Which read held each is not known, so their times are in doubt."""
        if (exchange := self.exchange) and exchange.body:
            read_ns = reads[-2]
            with suppress(EventTooLargeError):
                chunks = exchange.body.feed(b"".join(self._pieces))
                exchange.take_read(chunks, read_ns, read_ns, read_ns - self._earliest_ns, stamped=False)

    def _take(self, exchange: Exchange, reads: list[Any]) -> None:
        datas, ats_ns, reads_ns, blinds_ns = reads[::4], reads[1::4], reads[2::4], reads[3::4]
        if not self._bytes and self._opened_ns <= ats_ns[0] < self._earliest_ns:
            self.abort(("early_reply", "the server answered before it was asked"))
            return
        self._bytes += sum(map(len, datas))
        pieces, ends = self._parsed(datas)
        if (body := exchange.body or self._begin_body(exchange)) is None:
            return
        end_ns, starts = None, [0, *ends[:-1]]
        may_be_plain = len(datas) > 1 and all(map(le, [self._earliest_ns, *ats_ns[:-1], *ats_ns], ats_ns + reads_ns))
        if may_be_plain and (plain := body.feed_plain(pieces)):
            exchange.take_plain(plain, list(map(sub, ends, starts)), ats_ns, reads_ns, blinds_ns)
            self._earliest_ns = ats_ns[-1]
        else:
            for start, end, stamp_ns, read_ns, blind_ns in zip(starts, ends, ats_ns, reads_ns, blinds_ns, strict=True):
                stamped = self._earliest_ns <= stamp_ns <= read_ns
                at_ns = self._earliest_ns = stamp_ns if stamped else read_ns
                exchange.take_read(body.feed(b"".join(pieces[start:end])), at_ns, read_ns, blind_ns, stamped=stamped)
                if end_ns is None and (body.reply.done or self.reply_is_whole):
                    end_ns = at_ns
        if end_ns is not None:
            self._finish(exchange, end_ns)
        elif self._bytes > MAX_BODY_BYTES:
            self.abort(("too_large", f"the reply is larger than {MAX_BODY_BYTES >> 20} MB"))
        elif body.reply.output_chunks:
            self._choose_priority(exchange, body.reply)

    def _parsed(self, datas: list[bytes]) -> tuple[list[bytes], list[int]]:
        """The pieces of the body, and how many of them had come by the end of each read."""
        parse, gathered = self._parser.feed_data, self._pieces
        ends = [parse(data) or len(gathered) for data in datas]
        pieces = gathered.copy()
        gathered.clear()
        return pieces, ends

    def _begin_body(self, exchange: Exchange) -> BodyReader | None:
        if self._status is None:
            if self._bytes > _MAX_HEAD_BYTES:
                self.abort(("bad_http", "the reply's headers never end"))
            return None
        exchange.http_status = self._status
        if self._encoding and self._status < 300:
            said = f"the reply is compressed ({self._encoding[:40].decode(errors='replace')}), which hides its timing"
            self.abort(("compressed", said))
            return None
        exchange.body = BodyReader(exchange.request.api, self._status)
        return exchange.body

    def _blind_ns(self, at_ns: int, read_ns: int, size: int) -> int:
        """A read's stamp is that of its last bytes. How much earlier can the others have come, unseen?"""
        if size >= _FULL_BYTES:
            self._note_hold_up(read_ns)
        segments, expected = self._transport.segments_received(), self._segments
        self._segments = segments or 0
        came_together = segments is not None and segments <= expected and at_ns <= read_ns
        return 0 if came_together else min(at_ns, read_ns) - max(self._lane.quiet_ns, self._read_ns)

    def _note_hold_up(self, now_ns: int) -> None:
        """While a full socket is left alone the server waits, so what comes after has true stamps and is still late."""
        unattended_ns = now_ns - max(self._lane.quiet_ns, self._read_ns)
        if unattended_ns > _UNATTENDED_NS and self.exchange:
            self.exchange.held_up_ns += unattended_ns

    def _choose_priority(self, exchange: Exchange, reply: Reply) -> None:
        """A stream is urgent until its first token and again near its end."""
        request, tokens = exchange.request, reply.output_tokens or reply.output_chunks
        if not self._has_output:
            self._has_output = True
            self._pool.first_token(exchange)
            self._transport.delay_acks()
        if request.hang_up_tokens and tokens >= request.hang_up_tokens:
            self.abort(HUNG_UP)
            return
        chunks_left = (
            ((request.hang_up_tokens or request.asked_tokens or NEVER) - tokens) * reply.output_chunks // tokens
        )
        self._may_hold = max(min(chunks_left - _LAST_FEW - 1, _MOST_HELD), 0)
        self._watch(self._poller.bulk if chunks_left > _LAST_FEW else self._poller.urgent, self._events)

    def _finish(self, exchange: Exchange, at_ns: int) -> None:
        self.exchange = None
        self.replies += 1
        self.streamed = bool(exchange.body and exchange.body.streamed)
        exchange.end(at_ns, self._read_ns, None)
        self._pool.ended(exchange)
        if exchange.upload_end_ns is None:
            self.close()
        else:
            self._watch(self._poller.urgent, READ)
            self._pool.freed(self)
