"""Turns a journal into a trace, a batch at a time."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from tracekit.content.anonymous import allowed
from tracekit.link.journal import Journal
from tracekit.trace.write import write_batches

_SUMMARY_COLUMNS = ["arrival_ns", "session", "status", "input_tokens", "output_tokens", "tokens_source"]


def seal(journal: Journal, path: Path, origin: Mapping[str, object], *, has_text: bool) -> pl.DataFrame:
    """Returns the columns that a summary needs. If the journal has no rows, nothing is written."""
    if journal.links.is_empty():
        return pl.DataFrame()
    journal.start_at_zero()
    batches = journal.batches() if has_text else allowed(journal.batches(), journal.links["id"].to_numpy())
    write_batches(batches, path, origin, has_text=has_text)
    return pl.read_parquet(path, columns=_SUMMARY_COLUMNS, glob=False)
