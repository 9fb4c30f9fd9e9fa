"""Cuts a byte stream into server-sent events. A measuring client logs everything, so nothing is dropped."""

import re

from tracekit.common.limits import MAX_EVENT_BYTES

Event = tuple[str, bytes]
"""The event's name (empty if it has none) and its data."""

COMMENT = ":"
STRAY = "?"  # a line that is not SSE

_ONE_LINE_OPENING = re.compile(rb"(event: (?!error\n)[\w.]+\n)?data: ")
_BOM = b"\xef\xbb\xbf"


class EventTooLargeError(ValueError):
    pass


class Framer:
    __slots__ = ("_after_cr", "_between_events", "_data", "_first_line", "_held", "_name", "_partial")

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._name = ""
        self._held = 0
        self._after_cr = False
        self._first_line = True
        self._between_events = False

    def feed(self, data: bytes) -> list[Event]:
        """The events that these bytes complete."""
        # Nearly every read is one whole event: one line of data after perhaps a name.
        if self._between_events and data[-2:] == b"\n\n" and 13 not in data:
            if data[:6] == b"data: " and data.find(10) == len(data) - 2:
                return [("", data[6:-2])]
            lines = data.split(b"\n")
            if len(lines) == 4 and lines[0][:7] == b"event: " and lines[1][:6] == b"data: ":
                return [(lines[0][7:].decode(errors="replace"), lines[1][6:])]
        if not data:
            return []
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        if 13 in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)
        events: list[Event] = []
        for line in lines:
            self._take_line(line, events)
        self._between_events = not (self._partial or self._data or self._name or self._after_cr or self._first_line)
        self._held = len(rest) if lines and not self._data else self._held + len(data)
        if self._held > MAX_EVENT_BYTES:
            raise EventTooLargeError(f"one event is larger than {MAX_EVENT_BYTES >> 20} MB")
        return events

    def payloads_of(self, pieces: list[bytes]) -> list[bytes] | None:
        """The data of each piece, if each is one whole event and all have one name. Nothing is taken."""
        opening = pieces[0][: pieces[0].find(b"data: ") + 6]
        if not (self._between_events and _ONE_LINE_OPENING.fullmatch(opening)):
            return None
        start = len(opening)
        payloads = [piece[start:-2] for piece in pieces]
        inside = b"".join(payloads)
        is_uniform = opening + (b"\n\n" + opening).join(payloads) + b"\n\n" == b"".join(pieces)
        return payloads if is_uniform and 10 not in inside and 13 not in inside else None

    def close(self) -> list[Event]:
        """The event that the stream left without its blank line, if any."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _take_line(self, line: bytes, events: list[Event]) -> None:
        if self._first_line:
            line, self._first_line = line.removeprefix(_BOM), False
        if not line:
            if self._data:
                events.append((self._name, b"\n".join(self._data)))
                self._data.clear()
            self._name, self._held = "", 0
            return
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data.append(value)
        elif field == b"event":
            self._name = value.decode(errors="replace")
        elif not field:
            events.append((COMMENT, value))
        elif field == b"error":  # not SSE, but how llama.cpp used to fail
            events.append(("error", value))
        elif field not in (b"id", b"retry"):
            events.append((STRAY, line))
