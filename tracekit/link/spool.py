"""Holds a log's calls in a temporary file until all have been read, and gives them back in order of start.

Each distinct message is written once, so the file is about as large as the trace will be, and not as the log.
"""

import os
import tempfile
from array import array
from collections.abc import Iterator

import msgspec
import numpy as np

from tracekit.link.prompt import Texts
from tracekit.link.split import SplitCall

_SIZE_BYTES = 4
_FIRST_READ_BYTES = 8192  # most records fit, and then need no second read
_TEXTS_KNOWN = 250_000  # about 25 MB of hashes; a text that has not been sent for longer is written again

_Record = tuple[SplitCall, dict[int, int]]
"""A call, and where each of its texts stands in the file."""


class CallSpool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._size = 0
        self._starts_ns, self._offsets = array("q"), array("q")
        self._text_offsets: dict[int, int] = {}

    def add(self, call: SplitCall, texts: dict[int, bytes]) -> None:
        known = self._text_offsets
        if len(known) > _TEXTS_KNOWN:
            known.clear()
        offsets = {name: known.get(name) for name in texts}
        for name in [name for name, offset in offsets.items() if offset is None]:
            offsets[name] = known[name] = self._write(texts[name])
        self._starts_ns.append(call.start_ns)
        self._offsets.append(self._write(msgspec.msgpack.encode((call, offsets))))

    def in_order_of_start(self) -> Iterator[tuple[SplitCall, Texts]]:
        self._file.flush()
        self._text_offsets = {}
        decode = msgspec.msgpack.Decoder(_Record).decode
        for offset in np.asarray(self._offsets)[np.argsort(self._starts_ns, kind="stable")]:
            call, offsets = decode(self._read(int(offset)))
            yield call, self._texts_at(offsets)

    def close(self) -> None:
        self._file.close()

    def _texts_at(self, offsets: dict[int, int]) -> Texts:
        return lambda name: self._read(offsets[name])

    def _write(self, data: bytes) -> int:
        offset = self._size
        self._size += self._file.write(len(data).to_bytes(_SIZE_BYTES)) + self._file.write(data)
        return offset

    def _read(self, offset: int) -> bytes:
        data = os.pread(self._file.fileno(), _FIRST_READ_BYTES, offset)
        size = int.from_bytes(data[:_SIZE_BYTES])
        if _SIZE_BYTES + size <= len(data):
            return data[_SIZE_BYTES : _SIZE_BYTES + size]
        return os.pread(self._file.fileno(), size, offset + _SIZE_BYTES)
