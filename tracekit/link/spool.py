"""Holds a log's calls in a temporary file until all have been read, and gives them back in order of start.

Each distinct message is written once, so the file is about as large as the trace will be, and not as the log.
"""

import os
import tempfile
from array import array
from collections.abc import Iterator
from functools import lru_cache, partial

import msgspec
import numpy as np

from tracekit.link.prompt import Texts
from tracekit.link.split import SplitCall

_TEXTS_KNOWN = 250_000  # about 25 MB of hashes; a text that has not been sent for longer is written again
_BUNDLES_IN_HAND = 8

_Bundle = dict[int, bytes]
"""By hash, the texts that one call was the first to have."""
_Record = tuple[SplitCall, dict[int, int]]
"""A call, and for each of its texts the number of the bundle that holds it."""


class CallSpool:
    """The file has two values for each call: its bundle, and then its record."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._starts_ns, self._offsets = array("q"), array("q", [0])
        self._bundle_of: dict[int, int] = {}

    def add(self, call: SplitCall, texts: dict[int, bytes]) -> None:
        bundle_of, number = self._bundle_of, len(self._starts_ns)
        if len(bundle_of) > _TEXTS_KNOWN:
            bundle_of.clear()
        bundle = {name: text for name, text in texts.items() if name not in bundle_of}
        bundle_of.update(dict.fromkeys(bundle, number))
        self._starts_ns.append(call.start_ns)
        for value in (bundle, (call, {name: bundle_of[name] for name in texts})):
            self._offsets.append(self._offsets[-1] + self._file.write(msgspec.msgpack.encode(value)))

    def in_order_of_start(self) -> Iterator[tuple[SplitCall, Texts]]:
        self._file.flush()
        self._bundle_of = {}
        decode_bundle, decode_record = msgspec.msgpack.Decoder(_Bundle).decode, msgspec.msgpack.Decoder(_Record).decode
        bundle = lru_cache(_BUNDLES_IN_HAND)(lambda number: decode_bundle(self._read(2 * number)))

        def text(bundle_of: dict[int, int], name: int) -> bytes:
            return bundle(bundle_of[name])[name]

        for number in np.argsort(self._starts_ns, kind="stable"):
            call, bundle_of = decode_record(self._read(2 * int(number) + 1))
            yield call, partial(text, bundle_of)

    def close(self) -> None:
        self._file.close()

    def _read(self, value: int) -> bytes:
        start, end = self._offsets[value], self._offsets[value + 1]
        return os.pread(self._file.fileno(), end - start, start)
