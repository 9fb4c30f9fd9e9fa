"""Puts frames aside until they are needed: the first in memory, and the rest in a temporary file with no name."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from tempfile import SpooledTemporaryFile
from typing import IO

import polars as pl

from tracekit.trace.write import write_rows

_IN_MEMORY_BYTES = 32 << 20
_BATCHES_HELD = 3  # the next ones to be given, which need not be put aside

Write = Callable[[pl.DataFrame, IO[bytes]], object]
"""Writes a frame as Parquet."""


class Spill:
    def __init__(self, write: Write = pl.DataFrame.write_parquet) -> None:
        self._write = write
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def add(self, rows: pl.DataFrame, pile: int = 0) -> None:
        self._write(rows, encoded := io.BytesIO())
        self._places[pile].append((self._file.seek(0, os.SEEK_END), self._file.write(encoded.getvalue())))

    def read(self, pile: int = 0) -> Iterator[pl.DataFrame]:
        for start, size in self._places[pile]:
            self._file.seek(start)
            yield pl.read_parquet(self._file.read(size))

    def close(self) -> None:
        self._file.close()


def in_order(parts: Iterable[pl.DataFrame], batch_rows: int) -> Iterator[pl.DataFrame]:
    """A trace's batches, from parts of it in any order. Its ids count its rows from 0, and rise within each part."""
    held: dict[int, list[pl.DataFrame]] = defaultdict(list)
    counts: Counter[int] = Counter()  # of each batch's rows that have come
    next_batch = 0
    # A trace's own writer stores the tools and the system prompt that rows share only once.
    with closing(Spill(lambda rows, file: write_rows([rows], file))) as spill:

        def whole(batch: int) -> pl.DataFrame:
            del counts[batch]
            return pl.concat([*held.pop(batch, ()), *spill.read(batch)], rechunk=True).sort("id")

        for rows in parts:
            for count, batch in (rows["id"] // batch_rows).rle().struct.unnest().iter_rows():
                if batch < next_batch + _BATCHES_HELD:
                    held[batch].append(rows.head(count))
                else:
                    spill.add(rows.head(count), batch)
                counts[batch] += count
                rows = rows.slice(count)
                while counts[next_batch] == batch_rows:
                    yield whole(next_batch)
                    next_batch += 1
        yield from map(whole, sorted(counts))
