"""--add-usage: asks the upstream for token counts, and hides the frame that the app did not ask for."""

import re

from tracekit.common.jsonio import dumps, loads

_EVENT = re.compile(rb"(?s).*?(?:\r\n\r\n|\n\n|\r\r)")
_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_LONGEST_USAGE_FRAME = 1 << 16


def asking_for_usage(body: bytes) -> bytes | None:
    """The body of a Chat or Completions request with `include_usage`, or None if it needs no change."""
    try:
        request = loads(body)
        options = request.get("stream_options") or {}
        if request.get("stream") is not True or options.get("include_usage"):
            return None
        return dumps({**request, "stream_options": {**options, "include_usage": True}})
    except (ValueError, AttributeError):
        return None


class UsageFilter:
    """Holds back an event until it is whole, which is before any client could use it."""

    def __init__(self) -> None:
        self.held = b""

    def feed(self, data: bytes) -> bytes:
        data, at, passed = self.held + data, 0, []
        while event := _EVENT.match(data, at):
            at = event.end()
            if not (_USAGE.search(event[0]) and _is_only_usage(event[0])):
                passed.append(event[0])
        if len(data) - at > _LONGEST_USAGE_FRAME:
            passed.append(data[at:])
            at = len(data)
        self.held = data[at:]
        return b"".join(passed)


def _is_only_usage(event: bytes) -> bool:
    try:
        frame = loads(event.partition(b"data:")[2])
        return bool(frame.get("usage")) and not (frame.get("choices") or frame.get("error"))
    except (ValueError, AttributeError):
        return False
