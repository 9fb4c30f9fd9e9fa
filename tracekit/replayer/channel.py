"""Messages between the driver and a worker, over a socket that never blocks the sender."""

import socket
from collections import deque
from contextlib import suppress

import msgspec

from tracekit.common.framing import FrameReader, frame_head
from tracekit.replayer.plan import Plan

_SLICE = 1 << 17


class Rows(msgspec.Struct, tag=True):
    """The payload is JSON Lines."""

    lap: int
    last: bool


class Start(msgspec.Struct, tag=True):
    zero_ns: int  # on the worker's monotonic clock, which cannot step


class Stop(msgspec.Struct, tag=True):
    pass


class WantRows(msgspec.Struct, tag=True):
    pass


class Ready(msgspec.Struct, tag=True):
    opening_ns: int  # how long it needs before the zero, to open connections


class WorkerCounts(msgspec.Struct, tag=True):
    """Counts since the start, and samples since the last message."""

    in_flight: int = 0
    undecoded: int = 0  # done, and not yet known to be ok or failed
    ok: int = 0
    failed: int = 0
    done: int = 0
    ttft_ns: list[int] = []
    lateness_ns: list[int] = []


class ParquetPart(msgspec.Struct, tag=True):
    """The payload is Parquet."""

    table: str
    ended_ids: list[int]


class Done(msgspec.Struct, tag=True):
    left_rows_out: bool
    kernel_stamps: bool
    cpu_ns: int
    left_out: set[str]


Message = Plan | Rows | Start | Stop | WantRows | Ready | WorkerCounts | ParquetPart | Done


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent_bytes = 0
        self._unsent: deque[memoryview] = deque()
        self._reader = FrameReader[Message](Message)
        connection.setblocking(False)

    def post(self, message: Message, payload: bytes | memoryview = b"") -> None:
        head = frame_head(message, len(payload))
        self._unsent.append(memoryview(head))
        if len(payload):
            self._unsent.append(memoryview(payload))
        self.unsent_bytes += len(head) + len(payload)

    def send_some(self) -> bool:
        """Tells whether the socket took anything. A peer that has gone shows in `receive`."""
        if not self._unsent:
            return False
        try:
            sent = self.socket.send(self._unsent[0][:_SLICE])
        except BlockingIOError:
            return False
        except ConnectionError:
            sent = len(self._unsent[0])
        self.unsent_bytes -= sent
        if rest := self._unsent.popleft()[sent:]:
            self._unsent.appendleft(rest)
        return True

    def send_all(self) -> None:
        self.socket.setblocking(True)
        while self.send_some():
            pass
        self.socket.setblocking(False)

    def receive(self) -> list[tuple[Message, bytes]]:
        """The messages that have come in whole. Raises EOFError once the peer has gone."""
        data = b""
        with suppress(ConnectionError):
            try:
                data = self.socket.recv(_SLICE)
            except BlockingIOError:
                return []
        if not data:
            raise EOFError
        return self._reader.feed(data)
