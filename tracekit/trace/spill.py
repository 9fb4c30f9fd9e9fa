"""Puts frames aside until they are needed: the first in memory, and the rest in a temporary file with no name."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from tempfile import SpooledTemporaryFile
from typing import IO

import polars as pl

from tracekit.trace.write import write_rows

_IN_MEMORY_BYTES = 32 << 20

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

    def piles(self) -> list[int]:
        return sorted(self._places)

    def read(self, pile: int = 0) -> Iterator[pl.DataFrame]:
        for start, size in self._places[pile]:
            self._file.seek(start)
            yield pl.read_parquet(self._file.read(size))

    def close(self) -> None:
        self._file.close()


def in_order(parts: Iterable[pl.DataFrame], batch_rows: int) -> Iterator[pl.DataFrame]:
    """A trace's batches, from parts of it in any order. Its ids count its rows from 0, and rise within each part."""
    given = 0
    # A trace's own writer stores the tools and the system prompt that rows share only once.
    with closing(Spill(lambda rows, file: write_rows([rows], file))) as spill:
        for rows in parts:
            if rows["id"][-1] == given + rows.height - 1:  # they are just the next ones
                given += rows.height
                yield rows
                continue
            piles = (rows["id"] // batch_rows).rle().struct.unnest()
            for count, pile in piles.iter_rows():
                spill.add(rows.head(count), pile)
                rows = rows.slice(count)
        for pile in spill.piles():
            yield pl.concat(spill.read(pile), rechunk=True).sort("id")
