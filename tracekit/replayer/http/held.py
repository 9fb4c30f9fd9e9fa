"""Reads in mid-stream. They have their stamps, so they can wait, and cost less when they are decoded together."""

from array import array

import numpy as np
from numpy.typing import NDArray

from tracekit.common.units import SECOND

EVENT_END = b"}\n\n"
Times = NDArray[np.int64]


class HeldReads:
    """Each ends with a JSON event, and nearly each holds only that one.

    They are kept in three flat buffers. An object for each read would be cold by the time it is decoded, and those
    misses of the CPU's cache cost more than the decoding.
    """

    __slots__ = ("crowded", "data", "reads_ns", "stamps", "wall_zero_ns")

    def __init__(self, wall_zero_ns: int) -> None:
        self.wall_zero_ns = wall_zero_ns  # the run's zero on the wall clock, at the first read
        self.data = bytearray()
        self.stamps = bytearray()  # as the kernel gave them: seconds and nanoseconds, of 8 bytes each
        self.reads_ns = array("q")
        # By a read's place, where it held several events: how many, and how long before its stamp the first may be.
        self.crowded: dict[int, tuple[int, int]] = {}

    def walls_ns(self) -> Times:
        stamps = np.frombuffer(self.stamps, np.int64)
        return stamps[::2] * SECOND + stamps[1::2]

    def events_and_blinds(self) -> tuple[list[int], list[int]]:
        events, blinds_ns = [1] * len(self.reads_ns), [0] * len(self.reads_ns)
        for place, (count, blind_ns) in self.crowded.items():
            events[place], blinds_ns[place] = count, blind_ns
        return events, blinds_ns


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
