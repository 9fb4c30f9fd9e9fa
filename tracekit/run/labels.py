"""--label KEY=VALUE: what a user wants to remember of a run, such as the build that it tested."""

import re
from collections.abc import Mapping, Sequence

from tracekit.common.errors import InputError

Labels = str | Sequence[str] | Mapping[str, object]

_KEY = re.compile(r"\w[\w./-]{0,63}")
_MAX_VALUE_CHARS = 1000


def parse_labels(given: Labels) -> dict[str, str]:
    """Of two labels with one key, the later counts."""
    pairs = [f"{key}={value}" for key, value in given.items()] if isinstance(given, Mapping) else given
    labels = {}
    for pair in [pairs] if isinstance(pairs, str) else pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (equals and _KEY.fullmatch(key) and len(value) <= _MAX_VALUE_CHARS):
            raise InputError(
                f"--label: write {pair[:80]!r} as KEY=VALUE, like build=0.36.1."
                f" The key is one word, and the value has at most {_MAX_VALUE_CHARS:,} characters."
            )
        labels[key] = value
    return labels
