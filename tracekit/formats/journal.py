"""The journal that a recorder leaves when it is killed."""

import polars as pl

from tracekit.formats.ingest.source import Source
from tracekit.link.journal import is_journal, read_journal


def recognises(source: Source) -> bool:
    return is_journal(source.path)


def read(source: Source) -> pl.DataFrame:
    rows = read_journal(source.path)
    if rows.is_empty():
        raise source.error("has no requests: none had finished.")
    return rows
