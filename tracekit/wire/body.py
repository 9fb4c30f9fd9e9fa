"""Reads a reply's body, streamed or not, into chunks and a `Reply`."""

from tracekit.common.limits import MAX_EVENT_BYTES
from tracekit.wire.apis.base import Api
from tracekit.wire.reply import Chunk, Chunks, error_message
from tracekit.wire.sse import EventTooLargeError, Framer

_SSE_OPENINGS = (b"data:", b"event:", b"error:", b"id:", b"retry:", b":")
_MESSAGE_CHARS = 2000


class BodyReader:
    """Tells a stream from a whole reply by its first bytes, since content types are often wrong or missing."""

    __slots__ = ("_framer", "_held", "_http_status", "reply", "streamed")

    def __init__(self, api: Api, http_status: int = 200) -> None:
        self.reply = api.reply()
        self.streamed: bool | None = None if 200 <= http_status < 300 else False
        self._http_status = http_status
        self._framer = Framer()
        self._held = bytearray()

    def feed(self, data: bytes) -> list[Chunk]:
        """Raises EventTooLargeError past the limit."""
        if not self.streamed:
            self._held += data
            if len(self._held) > MAX_EVENT_BYTES:
                raise EventTooLargeError(f"the reply is larger than {MAX_EVENT_BYTES >> 20} MB")
            if self.streamed is None:
                self.streamed = _opens_a_stream(bytes(self._held[:64]))
            if not self.streamed:
                return []
            data, self._held = bytes(self._held), bytearray()
        events = self._framer.feed(data)
        if len(events) == 1:
            name, data = events[0]
            return [self.reply.event(name, data)]
        return [self.reply.event(*event) for event in events]

    def feed_plain(self, pieces: list[bytes]) -> Chunks | None:
        """A quicker `feed` for pieces that are each one event of plain output. If they are not, nothing is taken."""
        payloads = self._framer.payloads_of(pieces) if self.streamed else None
        return self.reply.plain_events(payloads) if payloads else None

    def close(self) -> list[Chunk]:
        if self.streamed:
            return [self.reply.event(*event) for event in self._framer.close()]
        body = self.reply.whole(bytes(self._held))
        return [("body", self.reply.all_output(), None, body, 0)] if body else []

    def fault(self) -> tuple[str, str] | None:
        """After `close`, why this is no success: an `error_kind` and a message."""
        reply, status = self.reply, self._http_status
        said = self._held[:_MESSAGE_CHARS].decode(errors="replace").strip()
        if not 200 <= status < 300:
            return f"http_{status}", error_message(reply.error)[:_MESSAGE_CHARS] if reply.error else said
        if said and not reply.frames and reply.error is None:
            return "bad_reply", f"the reply is not one of this API: {said}"
        fault = reply.fault()
        return fault and (fault[0], fault[1][:_MESSAGE_CHARS])


def _opens_a_stream(opening: bytes) -> bool | None:
    """None while too few bytes have come to tell."""
    if b"\xef\xbb\xbf".startswith(opening):
        return None
    start = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(_SSE_OPENINGS):
        return True
    if len(opening) < 64 and any(known.startswith(start) for known in _SSE_OPENINGS):
        return None
    return False
