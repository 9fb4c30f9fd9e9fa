"""Puts the segments of one TCP connection back in order.

A segment is passed on only after all that it follows: the earlier bytes of its own direction, and the bytes of the
other direction that it acknowledges. So a reply never comes before its request, however the capture was shuffled.
"""

from heapq import heappop, heappush
from typing import NamedTuple, Protocol

from tracekit.common.units import SECOND
from tracekit.recorder.sniffer.frames import ACK, FIN, RST, SYN

REORDER_NS = SECOND  # bytes that the other side has, but the capture has not after this long, were dropped by it
_RESEND_NS = 60 * SECOND  # bytes that the network lost are sent again, at ever longer intervals
_WINDOW = 1 << 28  # more than any sender has in flight, so a number further off than this is not of this connection
_OPENS_OR_ENDS = SYN | FIN | RST
_HALF, _MASK = 1 << 31, (1 << 32) - 1
BYTES_PER_PIECE = 150  # what Python needs to hold one piece of data and its time, beside the data


class Receiver(Protocol):
    """Takes what a connection carried. A side is 0 for the one whose packet was seen first, and 1 for the other."""

    def data(self, side: int, payload: bytes, at_ns: int) -> None: ...

    def gap(self, side: int, size: int) -> None:
        """Bytes are missing. The size is 0 for those from before the capture began."""

    def end(self, side: int, at_ns: int, *, reset: bool, one_sided: bool) -> None:
        """`one_sided` if the other side may have spoken, and no packet of it was ever seen."""


class _Held(NamedTuple):
    position: int
    at_ns: int
    flags: int
    ack: int
    payload: bytes


class Stream:
    """One direction. Positions are sequence numbers that do not wrap."""

    __slots__ = ("acked", "at_ns", "expected", "first", "has_ended", "held", "is_placed", "next", "side")

    def __init__(self, side: int) -> None:
        self.side = side
        self.first: int | None = None  # the lowest position seen
        self.expected: int | None = None  # before any is seen: what the other side's first data acknowledged
        self.is_placed = False  # whether `first` is final. Without a SYN, earlier segments may yet come.
        self.next = 0  # the first position not yet passed on
        self.acked = 0  # the other side has all before this
        self.at_ns = 0  # when the bytes before `next` had all come
        self.held: list[_Held] = []  # a heap
        self.has_ended = False

    def position(self, seq: int) -> int:
        return self.next + ((seq - self.next + _HALF) & _MASK) - _HALF

    def lacks(self, ack: int) -> bool:
        """Whether this number acknowledges bytes that have not been passed on."""
        if not self.is_placed:
            return bool(self.held)
        return 0 < (ack - self.next) & _MASK < _WINDOW

    @property
    def has_gap(self) -> bool:
        return self.held[0].position > self.next if self.held else self.acked > self.next


class TcpConnection:
    __slots__ = ("listener", "seen_ns", "streams", "waiting_since_ns")

    def __init__(self, listener: Receiver) -> None:
        self.listener = listener
        self.streams = (Stream(0), Stream(1))
        self.seen_ns = 0
        self.waiting_since_ns: int | None = None  # for bytes that are missing

    @property
    def has_ended(self) -> bool:
        return self.streams[0].has_ended and self.streams[1].has_ended

    @property
    def has_both_directions(self) -> bool:
        return self.streams[0].first is not None and self.streams[1].first is not None

    @property
    def held_bytes(self) -> int:
        return sum(len(held.payload) + BYTES_PER_PIECE for stream in self.streams for held in stream.held)

    def take(self, side: int, seq: int, ack: int, flags: int, payload: bytes, at_ns: int) -> bool:
        """False if the segment is of a later connection between the same ports."""
        stream, other = self.streams[side], self.streams[1 - side]
        # Nearly every segment is the next one, and acknowledges nothing unseen. This runs twice for each chunk.
        if (
            seq == stream.next & _MASK
            and not flags & _OPENS_OR_ENDS
            and self.waiting_since_ns is None
            and stream.is_placed
            and not 0 < (ack - other.next) & _MASK < _WINDOW
            and not stream.has_ended
        ):
            self.seen_ns = at_ns
            if payload:
                stream.next += len(payload)
                if at_ns > stream.at_ns:
                    stream.at_ns = at_ns
                self.listener.data(side, payload, stream.at_ns)
            return True
        if self._is_of_a_later_connection(stream, seq, flags, payload, at_ns):
            return False
        self.seen_ns = at_ns
        self._hold(stream, other, seq, ack, flags, payload, at_ns)
        self._pass_on()
        return True

    def give_up(self, now_ns: int | None) -> None:
        """Stop waiting for the bytes that will not come any more; with no time, for all of them."""
        while self.waiting_since_ns is not None:
            unplaced = [stream for stream in self.streams if stream.first is not None and not stream.is_placed]
            gapped = [stream for stream in self.streams if stream.is_placed and stream.has_gap]
            dropped = [stream for stream in gapped if stream.acked > stream.next]
            patience_ns = _RESEND_NS if gapped and not (unplaced or dropped) else REORDER_NS
            if now_ns is not None and now_ns - self.waiting_since_ns < patience_ns:
                return
            if unplaced:
                for stream in unplaced:
                    stream.is_placed = True
                    self.listener.gap(stream.side, 0)
            elif gapped:
                self._skip_gap(min(dropped or gapped, key=self._gap_order))
            else:  # each side acknowledges what the other has yet to say, which no real connection does
                stream = next(stream for stream in self.streams if stream.held)
                heappush(stream.held, (held := heappop(stream.held))._replace(flags=held.flags & ~(ACK | RST)))
            self._pass_on()

    def _is_of_a_later_connection(self, stream: Stream, seq: int, flags: int, payload: bytes, at_ns: int) -> bool:
        if self.has_ended and at_ns - self.seen_ns > REORDER_NS and flags & SYN:
            return True
        if stream.first is None:
            return False
        position = stream.position(seq)
        if flags & SYN:
            return position + 1 != stream.first and (stream.is_placed or not 0 < stream.first - position < _WINDOW)
        return bool(payload) and abs(position - stream.next) > _WINDOW

    def _hold(self, stream: Stream, other: Stream, seq: int, ack: int, flags: int, payload: bytes, at_ns: int) -> None:
        position = (seq if stream.first is None else stream.position(seq)) + bool(flags & SYN)
        if not stream.is_placed:
            stream.first = stream.next = stream.acked = min(
                position, position if stream.first is None else stream.first
            )
            stream.is_placed = bool(flags & SYN)
            # The first segment to be seen may follow a whole reply that was lost, and must not pass for that reply.
            if stream.expected and 0 < (missing := (stream.next - stream.expected) & _MASK) < _WINDOW:
                stream.first = stream.next = stream.acked = stream.next - missing
        if payload and flags & ACK and other.first is None and other.expected is None:
            other.expected = ack
        if flags & ACK and other.is_placed and other.lacks(ack):
            other.acked = max(other.acked, other.position(ack))
        if (payload or flags & (FIN | RST)) and abs(position - stream.next) <= _WINDOW:
            heappush(stream.held, _Held(position, at_ns, flags, ack, payload))

    def _pass_on(self) -> None:
        one, other = self.streams
        while self._pass_on_next(one, other) or self._pass_on_next(other, one):
            self.waiting_since_ns = None
        times = [stream.held[0].at_ns for stream in self.streams if stream.held]
        if times:
            self.waiting_since_ns = min(times)
        elif not any(stream.first is not None and (stream.has_gap or not stream.is_placed) for stream in self.streams):
            self.waiting_since_ns = None
        elif self.waiting_since_ns is None:
            self.waiting_since_ns = self.seen_ns

    def _pass_on_next(self, stream: Stream, other: Stream) -> bool:
        if not (stream.held and stream.is_placed) or stream.held[0].position > stream.next:
            return False
        position, at_ns, flags, ack, payload = stream.held[0]
        if flags & ACK and other.lacks(ack):
            return False
        if flags & RST and not flags & ACK and other.has_gap:  # a bare reset does not say what it follows
            return False
        heappop(stream.held)
        if stream.has_ended and not flags & RST:
            return True
        at_ns = max(at_ns, stream.at_ns)
        if not flags & RST and (new := payload[stream.next - position :]):
            stream.next, stream.at_ns = stream.next + len(new), at_ns
            self.listener.data(stream.side, new, at_ns)
        is_one_sided = other.first is None and not (flags & ACK and ack == other.expected)
        if flags & RST:
            stream.has_ended = other.has_ended = True
            self.listener.end(stream.side, at_ns, reset=True, one_sided=is_one_sided)
        elif flags & FIN:
            stream.next, stream.has_ended = stream.next + 1, True
            self.listener.end(stream.side, at_ns, reset=False, one_sided=is_one_sided)
        return True

    def _gap_order(self, stream: Stream) -> tuple[bool, int]:
        """Of two gaps, the later is the one whose next segment acknowledges the other.

        If each does, the later gap is on the side that was heard from again first.
        """
        other = self.streams[1 - stream.side]
        if not stream.held:
            return not (other.held and stream.lacks(other.held[0].ack)), 0
        return other.lacks(stream.held[0].ack), -stream.held[0].at_ns

    def _skip_gap(self, stream: Stream) -> None:
        other = self.streams[1 - stream.side]
        ends = [stream.held[0].position if stream.held else stream.acked]
        if other.held and stream.lacks(other.held[0].ack):
            ends.append(stream.position(other.held[0].ack))
        size, stream.next = min(ends) - stream.next, min(ends)
        if not stream.has_ended:
            self.listener.gap(stream.side, size)
