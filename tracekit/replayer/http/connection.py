"""HTTP/1.1 over one transport. This is the hot path: `_read` runs once for every chunk."""

import socket
from collections.abc import Callable, Generator
from time import monotonic_ns
from typing import Protocol

from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.common.units import MS, SECOND, US
from tracekit.replayer.http.backlog import DecodingBacklog
from tracekit.replayer.http.decoder import ReplyDecoder
from tracekit.replayer.http.exchange import HUNG_UP, Exchange
from tracekit.replayer.http.held import EVENT_END, NO_STAMP, TIMESPEC, HeldReads, Read
from tracekit.replayer.http.poller import READ, WRITE, Lane, Poller
from tracekit.replayer.http.transport import Transport, fault_of
from tracekit.replayer.plan import Endpoint
from tracekit.replayer.worker.schedule import NEVER
from tracekit.run.timing import Fault
from tracekit.wire.reply import Reply

_LAST_EVENT_END = EVENT_END + b"\r\n"  # of a JSON event that ends a chunk of HTTP
_DONE_END, _LAST_CHUNK = b"data: [DONE]\n\n\r\n", b"0\r\n\r\n"
_HEALTHY_ENDS = (_DONE_END, _DONE_END + _LAST_CHUNK)
_NEWLINE, _SIZE_LINE_BYTES = 10, 8  # a chunk of HTTP begins with a line of at most this many bytes
_MOST_HELD = 100  # reads in one batch, so that decoding it is a short step
_LAST_FEW = 3  # chunks from the end, at which a stream becomes urgent again
_HANDSHAKE_NS = 1500 * US  # a step of a TLS handshake takes this long, so it waits for such a gap between sends
_HANDSHAKE_PATIENCE_NS = 100 * MS  # and goes ahead if none comes
_FULL_BYTES = 32 << 10  # so much unread may have closed TCP's window
_UNATTENDED_NS = 20 * MS  # a window that was closed for longer has slowed the server
_OLD_STAMP_NS = 250 * US  # an older stamp may come from a wall clock that has stepped back
_STAMP_SPACE = socket.CMSG_SPACE(TIMESPEC.size)


class ConnectionOwner(Protocol):
    """Is told what becomes of a connection and its exchange."""

    kernel_stamps: bool
    backlog: DecodingBacklog
    first_token: Callable[[Exchange], None]
    over: Callable[[Exchange], None]

    def opened(self, connection: "Connection") -> None: ...
    def handed_over(self, decoder: ReplyDecoder) -> None: ...
    def ended(self, exchange: Exchange) -> None: ...
    def freed(self, connection: "Connection") -> None: ...
    def lost(self, connection: "Connection", *, by_server: bool) -> None: ...


class Connection:
    __slots__ = (
        *("_buffers", "_chunks_beyond", "_clock", "_decoder", "_decrypt", "_endpoint", "_events", "_fd", "_has_output"),
        *("_held", "_lane", "_may_hold", "_may_wait", "_opened_ns", "_opening", "_owner", "_poller", "_read_ns"),
        *("_receive", "_segment_bytes", "_segments", "_transport", "closed", "exchange", "replies", "streamed"),
    )

    def __init__(self, endpoint: Endpoint, poller: Poller, owner: ConnectionOwner) -> None:
        """Starts connecting. Raises OSError."""
        self.exchange: Exchange | None = None
        self.replies = 0
        self.streamed = self.closed = False
        self._endpoint, self._owner, self._poller, self._clock = endpoint, owner, poller, poller.clock

        self._transport = Transport(endpoint)
        self._receive, self._fd = self._transport.socket.recvmsg_into, self._transport.socket.fileno()
        self._opening: Generator[None, None, None] | None = self._transport.open()
        self._decrypt: Callable[[memoryview], tuple[bytes, bool]] | None = None
        self._buffers = poller.buffers
        self._segment_bytes = len(self._buffers[0])
        self._segments = 0  # the fewest TCP segments that can have carried what was read

        self._decoder: ReplyDecoder | None = None  # until the last bytes of its reply have been read
        self._opened_ns = self._read_ns = self._clock.now()
        self._has_output = False
        self._may_wait = False  # even the end of this reply need not be decoded at once
        self._held: HeldReads | None = None
        self._may_hold = self._chunks_beyond = 0  # of the chunks to come: those that fit this batch, and the rest

        self._lane, self._events = poller.urgent, READ | WRITE
        poller.handlers[self._fd] = self
        self._lane.epoll.register(self._fd, self._events)

    @property
    def is_between_replies(self) -> bool:
        return self._decoder is None

    def send(self, exchange: Exchange) -> None:
        """Send now, or as soon as the connection is open."""
        self.exchange = exchange
        if self._opening:
            return
        self._transport.queue(exchange.request.head, exchange.request.body)
        exchange.request.body = b""
        exchange.sent_ns = self._read_ns = self._clock.now()
        self._write()
        self._decoder = ReplyDecoder(exchange, self._endpoint.replica_header, exchange.sent_ns)
        self._has_output = False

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
        exchange, decoder, now_ns = self.exchange, self._decoder, self._clock.now()
        self.exchange = self._decoder = self._opening = None
        if decoder:
            decoder.response.close()
        if exchange:
            exchange.end(now_ns, now_ns, fault, by_client=by_client)
            self._owner.ended(exchange)
        self._owner.lost(self, by_server=not by_client)

    def catch_up(self) -> None:
        """Decode all that has been read."""
        while self.decode_some():
            pass

    def decode_some(self) -> bool:
        """Tells whether more is left."""
        decoder = self._decoder
        if decoder is None:
            return False
        if not decoder.queue:
            self._close_batch(decoder)
        if decoder.queue:
            decoder.step()
            if not (decoder.queue or self._held) or decoder.fault:
                self._follow(decoder)
        return bool(decoder.queue or self._held)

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
        can_wait = (
            self._endpoint.url.scheme == "https"
            and not self.exchange
            and now_ns < self._opened_ns + _HANDSHAKE_PATIENCE_NS
        )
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
        is_one_line = data.find(_NEWLINE, _SIZE_LINE_BYTES) == len(data) - 4  # four times as quick as counting
        events = 1 if is_one_line else data.count(EVENT_END)
        if stamp and events <= self._may_hold and data[-5:] == _LAST_EVENT_END:
            held = self._held or self._begin_batch(read_ns)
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
            self._take(self._as_read(data, stamp, read_ns, size), events)
        if is_over:
            self._lost(ConnectionError("the server closed the connection"), "closed")

    def _begin_batch(self, read_ns: int) -> HeldReads:
        self._held = HeldReads(self._clock)
        self._owner.backlog.add_stream(self, read_ns, is_needed=not self._may_wait)
        return self._held

    def _close_batch(self, decoder: ReplyDecoder) -> None:
        if held := self._held:
            self._held = None
            held.close(self._clock)
            decoder.size += len(held.data)
            decoder.queue.append(held)
            if self._may_wait and self._poller.is_behind(self._read_ns):
                held.pack()

    def _time_of(self, stamp: bytes) -> int:
        seconds, nanoseconds = TIMESPEC.unpack(stamp)
        return int(seconds * SECOND + nanoseconds - self._clock.wall_zero_ns)

    def _as_read(self, data: bytes, stamp: bytes | None, read_ns: int, size: int) -> Read:
        at_ns, events = self._time_of(stamp) if stamp else NO_STAMP, data.count(b"\n\n")
        is_one_event = events == 1 and data.endswith(b"\n\n\r\n")
        blind_ns = 0 if is_one_event and at_ns <= read_ns else self._blind_ns(at_ns, read_ns, size, events)
        self._read_ns = read_ns
        # A step back in the midst of a round, before it could be followed, makes a new stamp look old.
        if read_ns - at_ns > _OLD_STAMP_NS and self._clock.has_stepped():
            return Read(data, NO_STAMP, read_ns, max(blind_ns, read_ns - at_ns))
        return Read(data, at_ns, read_ns, blind_ns)

    def _take(self, read: Read, events: int) -> None:
        """A read that no batch holds."""
        decoder = self._decoder
        if decoder is None:
            self.abort(("early_reply", "the server spoke before it was asked"), by_client=False)
            return
        if not decoder.size and self._opened_ns <= read.at_ns < (decoder.exchange.sent_ns or 0):
            self.abort(("early_reply", "the server answered before it was asked"))
            return
        is_listed = bool(decoder.queue or self._held)
        self._close_batch(decoder)
        decoder.size += len(read.data)
        decoder.queue.append(read)
        chunks_left = self._may_hold + self._chunks_beyond - events
        if not (self._may_wait and self._is_routine(decoder, read.data, chunks_left)):
            self.catch_up()
            return
        if not read.data.endswith(_LAST_EVENT_END):
            self._say_over(decoder.exchange, read)
        if read.data.endswith(_LAST_CHUNK):
            self._owner.handed_over(decoder)
            self._end_reply(decoder)
            self._free()
            return
        if not is_listed:
            self._owner.backlog.add_stream(self, read.read_ns, is_needed=False)
        self._expect(chunks_left)

    @staticmethod
    def _is_routine(decoder: ReplyDecoder, data: bytes, chunks_left: int) -> bool:
        """Whether a read is plainly part of a healthy reply. Any other may be a failure or an end, and cannot wait."""
        if b'"error"' in data or decoder.size > MAX_BODY_BYTES:
            return False
        if data == _LAST_CHUNK:
            return bool(decoder.exchange.end_ns)
        return data.endswith(_LAST_EVENT_END) or (chunks_left <= _LAST_FEW and data.endswith(_HEALTHY_ENDS))

    def _say_over(self, exchange: Exchange, read: Read) -> None:
        if not exchange.end_ns:
            exchange.end_ns = min(read.at_ns, read.read_ns)
            self._owner.over(exchange)

    def _lost(self, error: OSError, kind: str) -> None:
        stale = self.replies and not (self._decoder and self._decoder.size)
        self.abort(fault_of(error, "stale_connection" if stale else kind), by_client=False)

    def _follow(self, decoder: ReplyDecoder) -> None:
        """Act on what has been decoded, which is all that has been read."""
        exchange = self.exchange
        if decoder.fault:
            self._held = None
        if exchange and decoder.end_ns is not None:
            self._end_reply(decoder)
            decoder.end_exchange()
            self._owner.ended(exchange)
        if decoder.fault:
            self.abort(decoder.fault)
        elif decoder.end_ns is None:
            if exchange and exchange.body and exchange.body.reply.output_chunks:
                self._choose_priority(decoder, exchange.body.reply)
        elif decoder.exchange.upload_end_ns is None or (decoder.response.is_whole and not decoder.response.keep_alive):
            self.close()
        elif decoder.response.is_whole:
            decoder.response.close()
            self._free()
        elif exchange:
            self._owner.freed(self)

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

    def _choose_priority(self, decoder: ReplyDecoder, reply: Reply) -> None:
        exchange, response = decoder.exchange, decoder.response
        request, tokens = exchange.request, reply.output_tokens or reply.output_chunks
        if not self._has_output:
            self._has_output = True
            self._owner.first_token(exchange)
            self._transport.delay_acks()
            shows_its_end = response.is_chunked and reply.ends_with_done  # without being decoded
            can_be_reused = response.keep_alive and exchange.upload_end_ns is not None
            self._may_wait = shows_its_end and can_be_reused and not request.is_needed
        if request.hang_up_tokens and tokens >= request.hang_up_tokens:
            self.abort(HUNG_UP)
            return
        tokens_left = (request.hang_up_tokens or request.asked_tokens or NEVER) - tokens
        self._expect(tokens_left * reply.output_chunks // tokens)

    def _expect(self, chunks_left: int) -> None:
        """A stream is urgent until its first token and again near its end."""
        self._may_hold = max(min(chunks_left - _LAST_FEW - 1, _MOST_HELD), 0)
        self._chunks_beyond = chunks_left - self._may_hold
        self._watch(self._poller.bulk if chunks_left > _LAST_FEW else self._poller.urgent, self._events)

    def _end_reply(self, decoder: ReplyDecoder) -> None:
        self.exchange, self._may_hold, self._may_wait = None, 0, False
        self.replies += 1
        self.streamed = bool(decoder.exchange.body and decoder.exchange.body.streamed)
        self._watch(self._poller.urgent, READ)

    def _free(self) -> None:
        self._decoder = None
        self._owner.freed(self)
