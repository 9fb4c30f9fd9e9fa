"""Holds a log's calls in a temporary file until all have been read, and gives them back in order of start.

Each distinct message is written once, so the file is about as large as the trace will be, and not as the log.
"""

import os
import tempfile
from array import array
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import msgspec
import numpy as np

from tracekit.link.prompt import Texts
from tracekit.link.split import SplitCall

_TEXTS_KNOWN = 250_000  # about 25 MB of hashes; a text that has not been sent for longer is written again
_RECORDS_IN_HAND = 8


class _Record(msgspec.Struct, gc=False, array_like=True):
    call: SplitCall
    own: dict[int, bytes]  # by hash, the texts that no earlier record holds
    holders: dict[int, int]  # for all its texts, the number of the record that holds each


class CallSpool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        self._starts_ns, self._offsets = array("q"), array("q", [0])
        self._holders: dict[int, int] = {}
        self._decode = msgspec.msgpack.Decoder(_Record).decode

    def add(self, call: SplitCall, texts: dict[int, bytes]) -> None:
        holders, number = self._holders, len(self._starts_ns)
        if len(holders) > _TEXTS_KNOWN:
            holders.clear()
        own = {name: text for name, text in texts.items() if name not in holders}
        holders.update(dict.fromkeys(own, number))
        record = _Record(call, own, {name: holders[name] for name in texts})
        self._starts_ns.append(call.start_ns)
        self._offsets.append(self._offsets[-1] + self._file.write(msgspec.msgpack.encode(record)))

    def in_order_of_start(self) -> Iterator[tuple[SplitCall, Texts]]:
        self._file.flush()
        self._holders = {}
        read_holder = lru_cache(_RECORDS_IN_HAND)(self._read)
        for number in np.argsort(self._starts_ns, kind="stable"):
            record = self._read(int(number))
            yield record.call, partial(_text, record, read_holder)

    def close(self) -> None:
        self._file.close()

    def _read(self, number: int) -> _Record:
        start, end = self._offsets[number], self._offsets[number + 1]
        return self._decode(os.pread(self._file.fileno(), end - start, start))


def _text(record: _Record, read: Callable[[int], _Record], name: int) -> bytes:
    return record.own.get(name) or read(record.holders[name]).own[name]
