"""Reads a capture's reply, once, for both the trace and the run."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.run.schema import CHUNKS
from tracekit.run.timing import BROKEN_OFF_KINDS, Fault, TimedReply
from tracekit.wire.apis import APIS
from tracekit.wire.body import BodyReader

if TYPE_CHECKING:
    from tracekit.link.capture import Capture

_BATCH_PIECES = 128
_ENDING_PIECES = 6  # every API closes a stream within this many events, and none of them is plain output
_UNTIMED_ENCODINGS = ("br", "zstd")


class RecordedReply(TimedReply):
    """Its times are on the capture's clock."""

    __slots__ = ("_is_timed", "reader")

    def __init__(self, capture: "Capture") -> None:
        super().__init__(capture.number, [[] for _ in CHUNKS])
        self.reader = BodyReader(APIS[capture.api], capture.http_status or 200)
        self.body = self.reader if capture.http_status else None
        self.http_status, self.sent_ns, self.upload_end_ns = (
            capture.http_status,
            capture.start_ns,
            capture.upload_end_ns,
        )
        last_ns = max(capture.end_ns or 0, capture.start_ns)
        pieces: list[bytes] = []
        with suppress(ValueError):  # what was read so far stands, as a failure
            pieces += decoded(capture.reply, capture.reply_encoding) if capture.reply_encoding else capture.reply
        is_timed = bool(capture.reply_ns) and capture.reply_encoding.lower() not in _UNTIMED_ENCODINGS
        times = capture.reply_ns[: len(pieces)] if is_timed else [last_ns] * len(pieces)
        with suppress(ValueError):
            self._read(pieces, times)
            for chunk in self.reader.close():
                self.take(chunk, times[-1], times[-1], False)
        self._is_timed = is_timed
        if not is_timed:
            self.first_token_ns = self.first_answer_ns = self.last_token_ns = None
            self.chunk_columns[CHUNKS.get_field_index("gap_ns")] = [None] * self.seq
        self.fault = self._fault(capture)
        if not self.end_ns:
            self.end_ns = times[-1] if times and self.fault is None else last_ns

    def columns(self) -> dict[str, Any]:
        return super().columns() | ({} if self._is_timed else {"longest_stall_ns": None})

    def _read(self, pieces: list[bytes], times: list[int]) -> None:
        reader, at = self.reader, 0
        while at < len(pieces):
            batch_end = min(at + _BATCH_PIECES, len(pieces) - _ENDING_PIECES) if reader.reply.output_chunks else at
            if batch_end > at and not self.end_ns and (plain := reader.feed_plain(pieces[at:batch_end])):
                self.take_many(plain, times[at:batch_end], times[at:batch_end])
                at = batch_end
                continue
            start, at = at, max(batch_end, at + 1)
            for one in range(start, at):
                for chunk in reader.feed(pieces[one]):
                    self.take(chunk, times[one], times[one], False)
                if reader.reply.done and not self.end_ns:
                    self.end_ns = times[one]

    def _fault(self, capture: "Capture") -> Fault | None:
        """As in a replay, a reason that the server itself gave comes before what broke the reply off."""
        said = self.reader.fault()
        if said is None or said[0] not in BROKEN_OFF_KINDS:
            return said
        if capture.unfinished:
            return "interrupted", "the recording ended first"
        if capture.hung_up:
            return "hung_up", "the caller hung up"
        return said if capture.http_status else ("closed", "the server gave no answer")


def decoded(pieces: list[bytes], encoding: str) -> Iterator[bytes]:
    """One piece for each piece, except for br and zstd."""
    encoding, room = encoding.strip().lower(), MAX_BODY_BYTES
    try:
        if encoding in ("gzip", "x-gzip", "deflate"):
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            plain = (inflater.decompress(piece, room + 1) for piece in pieces)
        elif encoding in ("br", "zstd"):
            stream = pa.CompressedInputStream(pa.BufferReader(b"".join(pieces)), encoding.replace("br", "brotli"))
            plain = (data for data in iter(lambda: stream.read(4096), b""))
        else:
            yield from pieces
            return
        for data in plain:
            if (room := room - len(data)) < 0:
                raise ValueError("too large")
            yield data
    except (zlib.error, OSError, pa.ArrowException):
        raise ValueError("badly compressed") from None
