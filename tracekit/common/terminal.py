"""Output for people. Text from a trace or a server stays text: it never becomes markup or an escape sequence."""

import io
import os
import sys
from typing import Any, TextIO


def printable(text: object) -> str:
    """The text on one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def notice(message: object) -> None:
    """Tell the user something on standard error, which keeps standard output free for results."""
    print("\n".join(map(printable, str(message).split("\n"))), file=sys.stderr, flush=True)


def forgiving(stream: TextIO | None, fault: type[OSError]) -> TextIO:
    """A standard stream that drops what meets this fault, so that a reader who leaves ends no job."""
    if stream is None:
        return open(os.devnull, "w")

    class Sink(io.FileIO):
        def write(self, data: Any) -> int:
            try:
                return super().write(data)
            except fault:
                return len(data)

    sink = io.BufferedWriter(Sink(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(sink, stream.encoding, stream.errors, line_buffering=True)
