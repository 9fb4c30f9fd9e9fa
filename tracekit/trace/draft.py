"""A trace that is being made step by step, with no more than its outline in memory."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from tracekit.trace.outline import Fill, filled
from tracekit.trace.read import Trace
from tracekit.trace.spill import in_order
from tracekit.trace.write import write_rows


class Draft:
    """A step either cuts the outline, or makes new rows. Those go to a file only if another step follows."""

    def __init__(self, trace: Trace, outline: pl.DataFrame, output: Path) -> None:
        self._trace, self._outline, self._output = trace, outline, output
        self._new_batches: Iterable[pl.DataFrame] | None = None
        self._folders = ExitStack()

    @property
    def outline(self) -> pl.DataFrame:
        self._store_new_rows()
        return self._outline

    @outline.setter
    def outline(self, rows: pl.DataFrame) -> None:
        self._outline = rows

    @property
    def fill(self) -> Fill:
        self._store_new_rows()
        return partial(filled, self._trace)

    def replace(self, parts: Iterable[pl.DataFrame], batch_rows: int | None = None) -> None:
        """The rows are now these, as `in_order` takes them."""
        self._new_batches = in_order(parts, batch_rows or self._trace.batch_rows)

    def batches(self) -> Iterable[pl.DataFrame]:
        return filled(self._trace, self._outline) if self._new_batches is None else self._new_batches

    def close(self) -> None:
        self._folders.close()

    def _store_new_rows(self) -> None:
        if self._new_batches is None:
            return
        folder = TemporaryDirectory(prefix=f".{self._output.name}.", dir=self._output.parent)
        file = Path(self._folders.enter_context(folder), "draft.parquet")
        write_rows(self._new_batches, file)
        self._trace, self._new_batches = Trace(file, str(self._output)), None
        self._outline = self._trace.outline(0, len(self._trace))
