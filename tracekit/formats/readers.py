"""The formats that can be imported, and telling them apart."""

from typing import Protocol

import polars as pl

from tracekit.formats import (
    azure,
    bailian,
    batch,
    burstgpt,
    conversations,
    dynamo,
    har,
    journal,
    jsonl,
    litellm,
    mooncake,
    otel,
    vidur,
    weka,
)
from tracekit.formats.ingest import log
from tracekit.formats.ingest.source import Source


class Reader(Protocol):
    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source) -> pl.DataFrame:
        """A trace's rows in arrival order, on the file's own clock."""


# The first to recognise a file reads it, so each stands before those that ask for less.
READERS: dict[str, Reader] = {
    "journal": journal,
    "jsonl": jsonl,
    "har": har,
    "otel": otel,
    "weka": weka,
    "dynamo": dynamo.LAYOUT,
    "bailian": bailian.LAYOUT,
    "mooncake": mooncake.LAYOUT,
    "azure": azure.LAYOUT,
    "vidur": vidur.LAYOUT,
    "burstgpt": burstgpt.LAYOUT,
    "litellm": litellm.LAYOUT,
    "conversations": conversations,
    "batch": batch,
    "log": log.ANY_LOG,
}


def format_of(source: Source) -> str:
    """Naming a column says that the file is a table."""
    tables_only = bool(source.options.columns)
    readers = {name: reader for name, reader in READERS.items() if isinstance(reader, log.Layout) or not tables_only}
    return next((name for name, reader in readers.items() if reader.recognises(source)), "log")
