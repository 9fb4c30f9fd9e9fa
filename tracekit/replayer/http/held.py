"""Reads that have their stamps, and so can wait to be decoded."""

import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracekit.common.units import SECOND
from tracekit.replayer.http.clock import Clock
from tracekit.replayer.worker.schedule import NEVER

EVENT_END = b"}\n\n"
NO_STAMP = NEVER
TIMESPEC = struct.Struct("qq")  # a kernel stamp: seconds and nanoseconds on the wall clock

_LZ4 = pa.Codec("lz4_raw")


class Read(NamedTuple):
    data: bytes
    at_ns: int  # the kernel's stamp, which is that of its last bytes
    read_ns: int
    blind_ns: int  # how long before the stamp its first bytes may have come


class HeldReads:
    """Reads in mid-stream. Each ends with a JSON event, and nearly each holds only that one.

    They are kept in three flat buffers. An object for each read would be cold by the time it is decoded, and those
    misses of the CPU's cache cost more than the decoding.
    """

    __slots__ = ("_size", "_step", "_wall_zero_ns", "crowded", "data", "reads_ns", "stamps")

    def __init__(self, clock: Clock) -> None:
        self.data: bytearray | bytes = bytearray()
        self.stamps = bytearray()
        self.reads_ns = array("q")
        # By a read's place, where it held several events: how many, and its `blind_ns`.
        self.crowded: dict[int, tuple[int, int]] = {}
        self._wall_zero_ns = clock.wall_zero_ns
        self._step: tuple[int, int] | None = None  # of the wall clock among them: when it was followed, and its size
        self._size: int | None = None  # of the data, while that is packed

    def close(self, clock: Clock) -> None:
        """No more reads will be added."""
        if self.reads_ns[0] < clock.stepped_ns or clock.has_stepped():
            self._step = clock.stepped_ns, clock.wall_zero_ns - self._wall_zero_ns

    def pack(self) -> None:
        """For a long wait. A stream's events are nearly alike, so they shrink to a tenth."""
        self._size, self.data = len(self.data), _LZ4.compress(self.data, asbytes=True)

    def unpacked(self) -> bytearray | bytes:
        return self.data if self._size is None else _LZ4.decompress(self.data, self._size, asbytes=True)

    def events_and_blinds(self) -> tuple[list[int], list[int]]:
        events, blinds_ns = [1] * len(self.reads_ns), [0] * len(self.reads_ns)
        for place, (count, blind_ns) in self.crowded.items():
            events[place], blinds_ns[place] = count, blind_ns
        return events, blinds_ns

    def sound_times_ns(self, earliest_ns: int) -> list[int] | None:
        """The stamps as run times, if each comes after the one before and before its read."""
        ats_ns = self._ats_ns()
        are_in_order = earliest_ns <= ats_ns[0] and (ats_ns[:-1] <= ats_ns[1:]).all()
        if self._step or not are_in_order or (ats_ns > np.frombuffer(self.reads_ns, np.int64)).any():
            return None
        times_ns: list[int] = ats_ns.tolist()
        return times_ns

    def one_by_one(self, body: bytes, earliest_ns: int) -> Iterator[Read]:
        """The reads, each with its part of the body that they carried."""
        events, blinds_ns = self.events_and_blinds()
        stepped_ns, step_ns = self._step or (NEVER, 0)
        columns = by_read(body, events), self._ats_ns().tolist(), self.reads_ns, blinds_ns
        for part, at_ns, read_ns, blind_ns in zip(*columns, strict=True):
            if read_ns >= stepped_ns:
                at_ns -= step_ns
            if at_ns > read_ns:
                yield Read(part, NO_STAMP, read_ns, read_ns - earliest_ns)
            elif self._step:
                yield Read(part, NO_STAMP, read_ns, max(blind_ns, read_ns - at_ns))
            else:
                yield Read(part, at_ns, read_ns, blind_ns)
            earliest_ns = min(at_ns, read_ns)

    def _ats_ns(self) -> np.ndarray:
        stamps = np.frombuffer(self.stamps, np.int64)
        return stamps[::2] * SECOND + stamps[1::2] - self._wall_zero_ns


def by_read(body: bytes, events: list[int]) -> list[bytes]:
    """Cut the body that some held reads carried, given how many events each held."""
    parts, start = [], 0
    for count in events[:-1]:
        end = start
        for _ in range(count):
            found = body.find(EVENT_END, end)
            end = found + len(EVENT_END) if found >= 0 else len(body)
        parts.append(body[start:end])
        start = end
    return [*parts, body[start:]]
