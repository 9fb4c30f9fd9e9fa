"""Output for people. Text from a trace or a server stays text: it never becomes markup or an escape sequence."""

import sys


def printable(text: object) -> str:
    """The text on one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def notice(message: object) -> None:
    """Tell the user something on standard error, which keeps standard output free for results."""
    print("\n".join(map(printable, str(message).split("\n"))), file=sys.stderr, flush=True)
