"""Turns packets into captures of LLM calls. It has no I/O and no clock but the packets' own."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tracekit.common.units import MS, SECOND
from tracekit.link.capture import Capture
from tracekit.recorder.sniffer.calls import CallQueue
from tracekit.recorder.sniffer.frames import LINK_TYPES, reverse, segment_in
from tracekit.recorder.sniffer.http import HttpConnection
from tracekit.recorder.sniffer.losses import Loss
from tracekit.recorder.sniffer.pcap import Packet
from tracekit.recorder.sniffer.tcp import REORDER_NS, TcpConnection

MAX_CONNECTIONS = 50_000
MAX_BUFFERED_BYTES = 512 << 20
_WEIGHINGS_PER_LIMIT = 16  # how often all that is buffered is added up, while the limit's worth of packets is read
_TIDY_EVERY_NS = 100 * MS
_CLOSED_KEPT_NS = 10 * SECOND  # so that late copies of its packets are not taken for a new connection
_CALLS_HELD_NS = 2 * REORDER_NS  # the longest that finished calls wait for a connection that may have earlier ones


class _Connection(NamedTuple):
    flow: bytes  # of side 0
    tcp: TcpConnection
    http: HttpConnection


class PacketReader:
    def __init__(self, max_connections: int = MAX_CONNECTIONS, max_buffered_bytes: int = MAX_BUFFERED_BYTES) -> None:
        self.calls = CallQueue()
        self.packets = 0
        self._max_connections, self._max_buffered_bytes = max_connections, max_buffered_bytes
        self._sides: dict[bytes, tuple[_Connection, int]] = {}  # by flow
        self._waiting: dict[bytes, _Connection] = {}
        self.now_ns = self._tidied_ns = self._swept_ns = 0
        self._bytes_since_weighing = 0
        self._has_seen_both_directions = False

    def read(self, packets: Iterable[Packet]) -> list[Capture]:
        """The calls that have ended. Limits are enforced between calls of this, so give it a few MB at most."""
        sides, size, count = self._sides, 0, 0
        for at_ns, link_type, frame in packets:
            count += 1
            size += len(frame)
            if not 0 <= at_ns - self._tidied_ns < _TIDY_EVERY_NS:
                self._tidy(at_ns)
            if (segment := segment_in(link_type, frame)) is None:
                self.calls.count(Loss.LINK_TYPE, link_type not in LINK_TYPES)
                continue
            flow, seq, ack, flags, payload = segment
            if payload is None:
                self.calls.count(Loss.CUT_PACKETS)
                continue
            connection, side = sides.get(flow) or self._open(flow)
            tcp = connection.tcp
            if not tcp.take(side, seq, ack, flags, payload, at_ns):
                self._close(connection, Loss.PACKETS)
                connection, side = self._open(flow)
                tcp = connection.tcp
                tcp.take(side, seq, ack, flags, payload, at_ns)
            if tcp.waiting_since_ns is not None:
                self._waiting[connection.flow] = connection
        if count:
            self.now_ns = at_ns
        self.packets += count
        self._bytes_since_weighing += size
        if self._bytes_since_weighing > self._max_buffered_bytes // _WEIGHINGS_PER_LIMIT and self._shed_bytes():
            return self.calls.ended_by(math.inf)
        return self._ended()

    def wait(self, quiet_ns: int) -> list[Capture]:
        """No packet has come for this long since the last."""
        self._give_up(self.now_ns + quiet_ns)
        return self._ended(quiet_ns)

    def close(self) -> list[Capture]:
        connections = self._connections()
        self._has_seen_both_directions |= any(connection.tcp.has_both_directions for connection in connections)
        for connection in connections:
            self._close(connection, Loss.UNDER_WAY_AT_END if self._has_seen_both_directions else Loss.ONE_DIRECTION)
        return self.calls.ended_by(math.inf)

    def _ended(self, quiet_ns: int = 0) -> list[Capture]:
        waits = [since for one in self._waiting.values() if (since := one.tcp.waiting_since_ns) is not None]
        return self.calls.ended_by(max(min(waits), self.now_ns + quiet_ns - _CALLS_HELD_NS) if waits else math.inf)

    def _connections(self) -> list[_Connection]:
        return [connection for connection, side in self._sides.values() if side == 0]

    def _open(self, flow: bytes) -> tuple[_Connection, int]:
        if len(self._sides) >= 2 * self._max_connections:
            self._shed_connections()
        http = HttpConnection(flow, self.calls)
        connection = _Connection(flow, TcpConnection(http), http)
        self._sides[reverse(flow)] = connection, 1
        self._sides[flow] = connection, 0
        return connection, 0

    def _close(self, connection: _Connection, loss: Loss) -> None:
        """`loss` is what becomes of its unfinished calls."""
        connection.tcp.give_up(None)
        connection.http.abandon(loss, max(connection.tcp.seen_ns, self.now_ns))
        self._has_seen_both_directions |= connection.tcp.has_both_directions
        self._waiting.pop(connection.flow, None)
        del self._sides[connection.flow]
        self._sides.pop(reverse(connection.flow), None)

    def _tidy(self, now_ns: int) -> None:
        if self._tidied_ns - REORDER_NS < now_ns < self._tidied_ns:
            return  # only a packet out of order
        self._tidied_ns = now_ns
        self._give_up(now_ns)
        if abs(now_ns - self._swept_ns) > _CLOSED_KEPT_NS:
            self._swept_ns = now_ns
            for connection in self._connections():
                if connection.tcp.has_ended and now_ns - connection.tcp.seen_ns > _CLOSED_KEPT_NS:
                    self._close(connection, Loss.PACKETS)

    def _give_up(self, now_ns: int) -> None:
        for connection in self._waiting.values():
            connection.tcp.give_up(now_ns)
        self._waiting = {flow: one for flow, one in self._waiting.items() if one.tcp.waiting_since_ns is not None}

    def _shed_connections(self) -> None:
        """Forgets a quarter: the idle before the busy, and the longest silent first. An idle one loses nothing."""
        connections = sorted(self._connections(), key=lambda one: (one.http.is_busy, one.tcp.seen_ns))
        for connection in connections[: len(connections) // 4 + 1]:
            self._close(connection, Loss.LIMIT)

    def _shed_bytes(self) -> bool:
        """Drops the requests that hold most, until the rest is within the limit. Tells whether it was over."""
        self._bytes_since_weighing = 0
        weighed = [(one.tcp.held_bytes + one.http.held_bytes, one) for one in self._connections()]
        excess = sum(size for size, _ in weighed) - self._max_buffered_bytes
        was_over = excess + self.calls.held_bytes > 0
        for size, connection in sorted(weighed, key=lambda pair: -pair[0]):
            if excess <= 0:
                break
            excess -= size
            connection.http.shed()
            connection.tcp.give_up(None)
        return was_over
