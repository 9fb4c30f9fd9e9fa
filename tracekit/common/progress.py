"""The line that shows how a long job is going."""

import shutil
import sys
import time
from contextlib import suppress

_FIRST_LINE_AFTER_S = 1  # so that a short job leaves no line in a log
_NEW_LINE_EVERY_S = 5
_ERASE_LINE = "\r\x1b[K"


class ProgressLine:
    """One line that is redrawn on a terminal. Anywhere else, a new line every few seconds if there is news."""

    def __init__(self, *, may_redraw: bool = True) -> None:
        self._redraws = may_redraw and sys.stderr.isatty()
        self._next_line_at = time.monotonic() + _FIRST_LINE_AFTER_S
        self._shown = ""

    def show(self, progress: object) -> None:
        line = str(progress)
        if line == self._shown:
            return
        if self._redraws:
            _write(_ERASE_LINE + line[: shutil.get_terminal_size().columns - 1])
            self._shown = line
        elif time.monotonic() >= self._next_line_at:
            _write(f"{line}\n")
            self._shown, self._next_line_at = line, time.monotonic() + _NEW_LINE_EVERY_S

    def clear(self) -> None:
        if self._redraws:
            _write(_ERASE_LINE)
            self._shown = ""


def _write(text: str) -> None:
    with suppress(OSError):  # a terminal that has gone, or a log on a full disk, must not end the job
        print(text, end="", file=sys.stderr, flush=True)
