"""Says when reads are decoded. Reading cannot wait, since a stamp is lost when two chunks share a read. Decoding can.

While the loop keeps up, everything is decoded within half a second. While reading is behind, replies that no later
turn needs stay as bytes, until there is time or the run is over.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from tracekit.common.units import MS
from tracekit.replayer.http.decoder import ReplyDecoder
from tracekit.replayer.http.exchange import Exchange
from tracekit.replayer.http.held import HeldReads

# Reads are cheaper to decode together, so they wait this long. A reply that a later turn needs never waits longer than
# the second, or its end would have much to decode before that turn can go.
_HOLD_NS, _LONGEST_NEEDED_NS = 400 * MS, 900 * MS
_MOST_BYTES = 512 << 20  # of whole replies; about ten million chunks
_REPLY_BYTES, _READ_BYTES = 6000, 24  # besides their data: a reply's objects, and a read's times


class OpenReply(Protocol):
    def decode_some(self) -> bool:
        """Tells whether more is left."""


class DecodingBacklog:
    def __init__(self, on_end: Callable[[Exchange], None]) -> None:
        self._on_end = on_end
        self._needed: deque[tuple[int, OpenReply]] = deque()  # each with the time of its oldest read that waits
        self._unneeded: deque[tuple[int, OpenReply]] = deque()
        self._whole: deque[tuple[int, ReplyDecoder]] = deque()  # each with its size in memory
        self._whole_bytes = 0

    def add_stream(self, stream: OpenReply, since_ns: int, *, is_needed: bool) -> None:
        (self._needed if is_needed else self._unneeded).append((since_ns, stream))

    def add_whole(self, decoder: ReplyDecoder) -> None:
        """A reply whose last bytes have been read."""
        size = _REPLY_BYTES
        for reads in decoder.queue:
            size += len(reads.data) + (_READ_BYTES * len(reads.reads_ns) if isinstance(reads, HeldReads) else 0)
        self._whole.append((size, decoder))
        self._whole_bytes += size

    def step(self, now_ns: int, *, is_behind: bool) -> bool:
        """Decode a little, and tell whether there was anything to."""
        if _decode_oldest(self._needed, now_ns - (_LONGEST_NEEDED_NS if is_behind else _HOLD_NS)):
            return True
        if is_behind and self._whole_bytes < _MOST_BYTES:
            return False
        return self._decode_whole() or _decode_oldest(self._unneeded, now_ns - _HOLD_NS)

    def _decode_whole(self) -> bool:
        if not self._whole:
            return False
        size, decoder = self._whole[0]
        decoder.step()
        if not decoder.queue:
            self._whole.popleft()
            self._whole_bytes -= size
            decoder.response.close()
            decoder.end_exchange()
            self._on_end(decoder.exchange)
        return True


def _decode_oldest(streams: deque[tuple[int, OpenReply]], until_ns: int) -> bool:
    if not streams or streams[0][0] > until_ns:
        return False
    if not streams[0][1].decode_some():
        streams.popleft()
    return True
