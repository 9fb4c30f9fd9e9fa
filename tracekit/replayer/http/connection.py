"""HTTP/1.1 over one transport. This is the hot path: `_read` runs once for every chunk."""

import socket
import struct
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from time import monotonic_ns
from typing import Protocol

import httptools
import numpy as np

from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.common.units import MS, SECOND, US
from tracekit.replayer.http.exchange import HUNG_UP, Exchange
from tracekit.replayer.http.held import EVENT_END, HeldReads, by_read
from tracekit.replayer.http.poller import READ, WRITE, Lane, Poller
from tracekit.replayer.http.response import ResponseParser
from tracekit.replayer.http.transport import Transport, fault_of
from tracekit.replayer.plan import Endpoint
from tracekit.replayer.worker.schedule import NEVER
from tracekit.run.timing import Fault
from tracekit.wire.body import BodyReader
from tracekit.wire.reply import Reply
from tracekit.wire.sse import EventTooLargeError

_LAST_EVENT_END = EVENT_END + b"\r\n"  # of a JSON event that ends a chunk of HTTP
_MAX_HEAD_BYTES = 1 << 20
_MOST_HELD = 100  # reads of one stream, so that decoding them is a short step
_LAST_FEW = 3  # chunks from the end, at which a stream becomes urgent again
_HANDSHAKE_NS = 1500 * US  # a step of a TLS handshake takes this long, so it waits for such a gap between sends
_HANDSHAKE_PATIENCE_NS = 100 * MS  # and goes ahead if none comes
_FULL_BYTES = 32 << 10  # so much unread may have closed TCP's window
_UNATTENDED_NS = 20 * MS  # a window that was closed for longer has slowed the server
_OLD_STAMP_NS = 250 * US  # an older stamp may come from a wall clock that has stepped back
_NO_STAMP = NEVER
_UNREADABLE = (httptools.HttpParserError, httptools.HttpParserUpgrade, EventTooLargeError)
_TIMESPEC = struct.Struct("qq")
_STAMP_SPACE = socket.CMSG_SPACE(_TIMESPEC.size)


class ConnectionOwner(Protocol):
    """Is told what becomes of a connection and its exchange."""

    kernel_stamps: bool
    holding: deque[tuple[int, "Connection"]]  # those with reads to decode, and since when

    def opened(self, connection: "Connection") -> None: ...
    def first_token(self, exchange: Exchange) -> None: ...
    def ended(self, exchange: Exchange) -> None: ...
    def freed(self, connection: "Connection") -> None: ...
    def lost(self, connection: "Connection", *, by_server: bool) -> None: ...


class Connection:
    __slots__ = (
        *("_buffers", "_bytes", "_clock", "_decrypt", "_earliest_ns", "_events", "_fd", "_has_output", "_held"),
        *("_is_tls", "_lane", "_may_hold", "_opened_ns", "_opening", "_owner", "_poller", "_read_ns", "_receive"),
        *("_segment_bytes", "_segments", "_transport", "closed", "exchange", "replies", "response", "streamed"),
    )

    def __init__(self, endpoint: Endpoint, poller: Poller, owner: ConnectionOwner) -> None:
        """Starts connecting. Raises OSError."""
        self.exchange: Exchange | None = None
        self.replies = 0
        self.streamed = self.closed = False
        self._owner, self._poller, self._clock = owner, poller, poller.clock

        self._transport = Transport(endpoint)
        self._receive, self._fd = self._transport.socket.recvmsg_into, self._transport.socket.fileno()
        self._opening: Generator[None, None, None] | None = self._transport.open()
        self._is_tls = endpoint.url.scheme == "https"
        self._decrypt: Callable[[memoryview], tuple[bytes, bool]] | None = None
        self._buffers = poller.buffers
        self._segment_bytes = len(self._buffers[0])
        self._segments = 0  # the fewest TCP segments that can have carried what was read

        self.response = ResponseParser(endpoint.replica_header)
        self._opened_ns = self._earliest_ns = self._read_ns = self._clock.now()
        self._bytes = 0  # of this reply
        self._has_output = False
        self._held: HeldReads | None = None
        self._may_hold = 0  # more events that can wait to be decoded

        self._lane, self._events = poller.urgent, READ | WRITE
        poller.handlers[self._fd] = self
        self._lane.epoll.register(self._fd, self._events)

    def send(self, exchange: Exchange) -> None:
        """Send now, or as soon as the connection is open."""
        self.exchange = exchange
        if self._opening:
            return
        self.response.expect_response()
        self._bytes, self._has_output = 0, False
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
        self.response.close()
        self._opening = None
        if exchange := self.exchange:
            self.exchange, now_ns = None, self._clock.now()
            exchange.end(now_ns, now_ns, fault, by_client=by_client)
            self._owner.ended(exchange)
        self._owner.lost(self, by_server=not by_client)

    def catch_up(self) -> None:
        """Decode all that has been read."""
        held, self._held, self._may_hold = self._held, None, 0
        if held and self.exchange:
            try:
                self._take_held(self.exchange, held)
            except _UNREADABLE as error:
                self._give_up(error, bytes(held.data[-80:]))

    def _give_up(self, error: Exception, data: bytes) -> None:
        if isinstance(error, EventTooLargeError):
            self.abort(("too_large", str(error)))
        else:
            self._salvage(self._read_ns)
            self.abort(("bad_http", f"{error}: {data[:80]!r}"))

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
        can_wait = self._is_tls and not self.exchange and now_ns < self._opened_ns + _HANDSHAKE_PATIENCE_NS
        if is_send_near and can_wait:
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
            self._segment_bytes = self._transport.segment_bytes()
            if self.exchange:
                self.send(self.exchange)
            else:
                self._owner.opened(self)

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
            if self._decrypt and size:
                data, is_over = self._decrypt(self._buffers[0][:size])
            else:
                data, is_over = self._buffers[0][:size].tobytes(), not size
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error, "reset")
            return
        self._segments += (size - 1) // self._segment_bytes + 1

        # A stamp is of no use if the wall clock has stepped since it may have been made.
        stamp = ancillary[0][2] if ancillary and self._lane.quiet_ns > self._clock.stepped_ns else None
        events = data.count(EVENT_END)
        if stamp and events <= self._may_hold and data[-5:] == _LAST_EVENT_END:
            held = self._held or self._begin_holding(read_ns)
            if events > 1:
                held.crowded[len(held.reads_ns)] = events, self._blind_ns(self._time_of(stamp), read_ns, size, events)
            held.data += data
            held.stamps += stamp
            held.reads_ns.append(read_ns)
            self._may_hold -= events
            self._read_ns = read_ns
        elif data:
            if self.exchange and not ancillary:
                self._owner.kernel_stamps = False
            self._take_now(data, stamp, read_ns, size)
        if is_over:
            self._lost(ConnectionError("the server closed the connection"), "closed")

    def _begin_holding(self, read_ns: int) -> HeldReads:
        self._held = HeldReads(self._clock.wall_zero_ns)
        self._owner.holding.append((read_ns, self))
        return self._held

    def _time_of(self, stamp: bytes) -> int:
        seconds, nanoseconds = _TIMESPEC.unpack(stamp)
        return int(seconds * SECOND + nanoseconds - self._clock.wall_zero_ns)

    def _take_now(self, data: bytes, stamp: bytes | None, read_ns: int, size: int) -> None:
        at_ns, events = self._time_of(stamp) if stamp else _NO_STAMP, data.count(b"\n\n")
        is_one_event = events == 1 and data.endswith(b"\n\n\r\n")
        blind_ns = 0 if is_one_event and at_ns <= read_ns else self._blind_ns(at_ns, read_ns, size, events)
        if self._has_just_stepped_back(at_ns, read_ns):
            at_ns, blind_ns = _NO_STAMP, max(blind_ns, read_ns - at_ns)
        self.catch_up()
        self._read_ns = read_ns
        if self.closed:
            return
        try:
            if self.exchange:
                self._take(self.exchange, data, at_ns, blind_ns)
            elif self.response.is_whole or not self.replies:
                self.abort(("early_reply", "the server spoke before it was asked"), by_client=False)
            else:  # the reply's last event has been seen, and these are the bytes that close it
                self.response.parse(data)
                if self.response.is_whole:
                    self._owner.freed(self)
        except _UNREADABLE as error:
            self._give_up(error, data)

    def _lost(self, error: OSError, kind: str) -> None:
        stale = self.replies and not self._bytes
        self.abort(fault_of(error, "stale_connection" if stale else kind), by_client=False)

    def _has_just_stepped_back(self, at_ns: int, read_ns: int) -> bool:
        """A step back in the midst of a round, before it could be followed, makes a new stamp look old."""
        return read_ns - at_ns > _OLD_STAMP_NS and self._clock.has_stepped()

    def _salvage(self, read_ns: int) -> None:
        """Log the events that came before the fault. Which read held each is not known, so their times are in doubt."""
        if (exchange := self.exchange) and exchange.body:
            with suppress(EventTooLargeError):
                chunks = exchange.body.feed(b"".join(self.response.take_pieces()))
                exchange.take_read(chunks, read_ns, read_ns, read_ns - self._earliest_ns, stamped=False)

    def _take(self, exchange: Exchange, data: bytes, at_ns: int, blind_ns: int) -> None:
        if not self._bytes and self._opened_ns <= at_ns < self._earliest_ns:
            self.abort(("early_reply", "the server answered before it was asked"))
            return
        self._bytes += len(data)
        pieces = self.response.parse(data)
        if body := exchange.body or self._begin_body(exchange):
            self._log_read(exchange, body, b"".join(pieces), at_ns, self._read_ns, blind_ns)
            self._go_on(exchange, body, self._earliest_ns if body.reply.done or self.response.is_whole else None)

    def _take_held(self, exchange: Exchange, held: HeldReads) -> None:
        assert exchange.body
        body, clock, end_ns = exchange.body, self._clock, None
        self._bytes += len(held.data)
        pieces = self.response.parse(held.data)
        events, blinds_ns = held.events_and_blinds()
        reads_ns = np.frombuffer(held.reads_ns, np.int64)
        ats_ns = held.walls_ns() - held.wall_zero_ns
        has_stepped = held.reads_ns[0] < clock.stepped_ns or self._has_just_stepped_back(
            int(ats_ns[-1]), held.reads_ns[-1]
        )
        are_in_order = self._earliest_ns <= ats_ns[0] and (ats_ns[:-1] <= ats_ns[1:]).all()
        are_sound = not has_stepped and are_in_order and (ats_ns <= reads_ns).all()
        if are_sound and len(pieces) == sum(events) and (plain := body.feed_plain(pieces)):
            exchange.take_plain(plain, events, ats_ns.tolist(), held.reads_ns.tolist(), blinds_ns)
            self._earliest_ns = int(ats_ns[-1])
        else:
            ats_ns[reads_ns >= clock.stepped_ns] -= clock.wall_zero_ns - held.wall_zero_ns
            parts = by_read(b"".join(pieces), events)
            for part, at_ns, read_ns, blind_ns in zip(parts, ats_ns.tolist(), held.reads_ns, blinds_ns, strict=True):
                if at_ns > read_ns:
                    blind_ns = read_ns - self._earliest_ns
                elif has_stepped:
                    at_ns, blind_ns = _NO_STAMP, max(blind_ns, read_ns - at_ns)
                self._log_read(exchange, body, part, at_ns, read_ns, blind_ns)
                if end_ns is None and body.reply.done:
                    end_ns = self._earliest_ns
        self._go_on(exchange, body, self._earliest_ns if end_ns is None and self.response.is_whole else end_ns)

    def _log_read(
        self, exchange: Exchange, body: BodyReader, data: bytes, stamp_ns: int, read_ns: int, blind_ns: int
    ) -> None:
        stamped = self._earliest_ns <= stamp_ns <= read_ns
        self._earliest_ns = stamp_ns if stamped else read_ns
        exchange.take_read(body.feed(data), self._earliest_ns, read_ns, blind_ns, stamped=stamped)

    def _go_on(self, exchange: Exchange, body: BodyReader, end_ns: int | None) -> None:
        if end_ns is not None:
            self._finish(exchange, end_ns)
        elif self._bytes > MAX_BODY_BYTES:
            self.abort(("too_large", f"the reply is larger than {MAX_BODY_BYTES >> 20} MB"))
        elif body.reply.output_chunks:
            self._choose_priority(exchange, body.reply)

    def _begin_body(self, exchange: Exchange) -> BodyReader | None:
        response = self.response
        if response.status is None:
            if self._bytes > _MAX_HEAD_BYTES:
                self.abort(("bad_http", "the reply's headers never end"))
            return None
        exchange.http_status, exchange.replica = response.status, response.replica
        if response.encoding and response.status < 300:
            self.abort(("compressed", f"the reply is compressed ({response.encoding[:40]}), which hides its timing"))
            return None
        exchange.body = BodyReader(exchange.request.api, response.status)
        return exchange.body

    def _blind_ns(self, at_ns: int, read_ns: int, size: int, events: int) -> int:
        """A read's stamp is that of its last bytes. How much earlier can the others have come, unseen?"""
        if size >= _FULL_BYTES:
            self._note_hold_up(read_ns)
        received, fewest = self._transport.segments_received(), self._segments
        self._segments = received or 0
        # Events that were written together fill their segments. With a segment for each, they may have come apart.
        full_segments = (size - 1) // self._segment_bytes + 1
        came_together = received is not None and received <= fewest and (full_segments == 1 or full_segments != events)
        if came_together and at_ns <= read_ns:
            return 0
        return min(at_ns, read_ns) - max(self._lane.quiet_ns, self._read_ns)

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
            self._owner.first_token(exchange)
            self._transport.delay_acks()
        if request.hang_up_tokens and tokens >= request.hang_up_tokens:
            self.abort(HUNG_UP)
            return
        tokens_left = (request.hang_up_tokens or request.asked_tokens or NEVER) - tokens
        chunks_left = tokens_left * reply.output_chunks // tokens
        self._may_hold = max(min(chunks_left - _LAST_FEW - 1, _MOST_HELD), 0)
        self._watch(self._poller.bulk if chunks_left > _LAST_FEW else self._poller.urgent, self._events)

    def _finish(self, exchange: Exchange, at_ns: int) -> None:
        self.exchange, self._may_hold = None, 0
        self.replies += 1
        self.streamed = bool(exchange.body and exchange.body.streamed)
        exchange.end(at_ns, self._read_ns, None)
        self._owner.ended(exchange)
        if exchange.upload_end_ns is None:
            self.close()
        else:
            self._watch(self._poller.urgent, READ)
            self._owner.freed(self)
