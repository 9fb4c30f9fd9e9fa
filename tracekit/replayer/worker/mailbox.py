"""A worker's side of its channel: rows come in, and parts and tallies go out."""

import os
import select
from collections import deque

import msgspec

from tracekit.common.units import MS
from tracekit.replayer.channel import Channel, ParquetPart, Rows, Start, Stop, WantRows, WorkerCounts
from tracekit.replayer.http.poller import READ, Poller
from tracekit.replayer.plan import Lap, Plan, Row
from tracekit.replayer.worker.schedule import Schedule

_TALLY_NS = 250 * MS
_ROWS_IN_HAND = 256
_MAX_UNSENT_BYTES = 128 << 20
_decode_row = msgspec.json.Decoder(Row).decode


class Mailbox:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.plan: Plan | None = None
        self.zero_ns: int | None = None  # on the monotonic clock
        self.stopped = self.has_news = False
        self.tally = WorkerCounts()
        self._lines: deque[tuple[int, bytes]] = deque()  # each with its lap
        self._awaits_rows = self._has_last_rows = False
        self._tally_ns = 0

    def listen(self, poller: Poller) -> None:
        poller.handlers[self.channel.socket.fileno()] = self
        poller.urgent.epoll.register(self.channel.socket.fileno(), READ)

    def wait(self) -> None:
        """Before the loop runs: send all that is posted, and wait for more from the driver."""
        self.channel.send_all()
        readable = select.poll()  # which takes any descriptor, as select does not
        readable.register(self.channel.socket, READ)
        readable.poll()
        self.on_ready(READ)

    def on_ready(self, events: int) -> None:
        self.has_news = True
        try:
            messages = self.channel.receive()
        except EOFError:
            os._exit(1)  # the driver was killed, and no load may outlive it
        for message, payload in messages:
            match message:
                case Rows(lap=lap, last=last):
                    self._lines += [(lap, line) for line in payload.splitlines()]
                    self._awaits_rows, self._has_last_rows = False, last
                case Plan():
                    self.plan = message
                case Start():
                    self.zero_ns = message.zero_ns
                case Stop():
                    self.stopped = True

    def step(self, schedule: Schedule, now_ns: int) -> bool:
        """Do one small piece of work, and tell whether there was any."""
        self.has_news = False
        if now_ns >= self._tally_ns:
            self.tally.in_flight = schedule.in_flight
            self.channel.post(self.tally)
            self.tally.ttft_ns, self.tally.lateness_ns, self._tally_ns = [], [], now_ns + _TALLY_NS
        if len(self._lines) < _ROWS_IN_HAND and not (self._awaits_rows or self._has_last_rows):
            self.channel.post(WantRows())
            self._awaits_rows = True
        adds = bool(self._lines) and schedule.wants_rows(now_ns)
        if adds and self.plan:
            schedule.add(row_on_lap(*self._lines.popleft(), self.plan.lap))
        schedule.all_added |= self._has_last_rows and not self._lines
        return self.channel.send_some() or adds

    def post_part(self, table: str, parquet: memoryview, ended_ids: list[int]) -> None:
        self.channel.post(ParquetPart(table, ended_ids), parquet)
        if self.channel.unsent_bytes > _MAX_UNSENT_BYTES:
            self.channel.send_all()  # the disk is too slow: fall behind, and say so, rather than grow without bound


def row_on_lap(lap: int, line: bytes, length: Lap) -> Row:
    row = _decode_row(line)
    if lap:
        row.lap = lap
        row.family += lap * length.families
        row.arrival_ns += lap * length.time_ns
        row.earliest_ns += lap * length.time_ns
        row.measured = True  # a lead-in is only one on the first lap
    return row
