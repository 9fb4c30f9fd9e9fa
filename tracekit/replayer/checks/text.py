"""Signs that a reply's text has gone wrong."""

import re

# A loop is so many characters and so many repeats at least, and a third of the text or _LONG_LOOP_CHARS.
_LEAST_LOOP_CHARS, _LEAST_REPEATS, _LONG_LOOP_CHARS = 120, 8, 2000
_LONGEST_UNIT_CHARS = 500
_PROBE_CHARS = 40  # long enough not to recur by chance within a unit
_CLOSING_CHARS = 20  # a loop may end in a few characters that are not part of it

# The replacement character; control characters but for whitespace and a terminal's escape; UTF-8 read as Latin-1.
_BROKEN = re.compile("[\ufffd\x00-\x08\x0e-\x1a\x1c-\x1f]|\u00e2[\u20ac\x80]|\u00c3[\x80-\xbf]")


def is_repetition(text: str) -> bool:
    """Whether one piece of text is said over and over, up to the end or through the middle."""
    return len(text) >= _LEAST_LOOP_CHARS + _CLOSING_CHARS and any(
        _loops_until(text, end) for end in (len(text) - _CLOSING_CHARS, 2 * len(text) // 3)
    )


def _loops_until(text: str, end: int) -> bool:
    probe = end - _PROBE_CHARS
    earlier = text.rfind(text[probe:end], max(probe - _LONGEST_UNIT_CHARS, 0), end - 1)
    if earlier < 0:
        return False
    unit = probe - earlier
    start = end - max(_LEAST_LOOP_CHARS, _LEAST_REPEATS * unit, min(len(text) // 3, _LONG_LOOP_CHARS))
    return start >= 0 and text[start : end - unit] == text[start + unit : end]


def has_broken_characters(text: str) -> bool:
    return _BROKEN.search(text) is not None
