"""The formats that can be imported, and telling them apart."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import polars as pl

from tracekit.common.errors import InputError
from tracekit.formats import (
    aiperf,
    batch,
    claude_code,
    codex,
    conversations,
    dynamo,
    har,
    journal,
    jsonl,
    langfuse,
    litellm,
    openrouter,
    otel,
)
from tracekit.formats.ingest.source import JoinedSource, Options, Source
from tracekit.formats.published import azure, bailian, burstgpt, mooncake, tracelab, vidur, weka
from tracekit.formats.tables import log
from tracekit.trace.write import is_trace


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
    "codex": codex,
    "claude-code": claude_code,
    "langfuse": langfuse,
    "aiperf": aiperf,
    "dynamo": dynamo.LAYOUT,
    "bailian": bailian.LAYOUT,
    "mooncake": mooncake.LAYOUT,
    "azure": azure.LAYOUT,
    "vidur": vidur.LAYOUT,
    "burstgpt": burstgpt.LAYOUT,
    "tracelab": tracelab.LAYOUT,
    "litellm": litellm.LAYOUT,
    "openrouter": openrouter.LAYOUT,
    "conversations": conversations,
    "batch": batch,
    "log": log.ANY_LOG,
}

# One session can stand in several files of these, so they are read as one.
_SPLIT_ACROSS_FILES = ("claude-code", "codex", "dynamo")
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|har|traj)(\.(gz|zst))?$", re.IGNORECASE)
_MOST_NAMED = 5


def open_sources(
    paths: Sequence[Path], options: Options, format: str | None
) -> tuple[list[tuple[Source, str]], list[str]]:
    """The sources with their formats, and a note on the files in folders that no reader knows."""
    found: list[tuple[Source, str]] = []
    unknown: list[str] = []
    for path in paths:
        for file in _data_files(path) if path.is_dir() else [path]:
            source = Source(file, options)
            if source.is_parquet and is_trace(file) and not path.is_dir():
                raise source.error('is a trace already. "tracekit transform" merges and reshapes traces.')
            with source.explaining_faults():
                name = None if source.is_parquet and is_trace(file) else format or _format_of(source)
            if name or not path.is_dir():
                found.append((source, name or "log"))
            else:
                unknown.append(str(file.relative_to(path)))
            if len(paths) > 1 or path.is_dir():
                source.release()
    if not found:
        raise InputError(f"{paths[0]} holds no file of a known format. Name the files themselves, or give --format.")

    sources = [(source, name) for source, name in found if name not in _SPLIT_ACROSS_FILES]
    for name in _SPLIT_ACROSS_FILES:
        if parts := [source for source, its_name in found if its_name == name]:
            sources.append((JoinedSource(parts), name))
    named = ", ".join(unknown[:_MOST_NAMED]) + (", ..." if len(unknown) > _MOST_NAMED else "")
    return sources, [f"files of no known format, left out: {len(unknown):,} ({named})"] if unknown else []


def _data_files(folder: Path) -> Iterator[Path]:
    """At any depth, in order of name. Hidden and empty files are passed over."""
    for path in sorted(folder.rglob("*")):
        is_hidden = any(name.startswith(".") for name in path.relative_to(folder).parts)
        if _DATA_FILE.search(path.name) and path.is_file() and path.stat().st_size and not is_hidden:
            yield path


def _format_of(source: Source) -> str | None:
    """None for a file that no reader knows. --column or --where says that the file is a table."""
    tables_only = bool(source.options.columns or source.options.where)
    readers = {name: reader for name, reader in READERS.items() if isinstance(reader, log.Layout) or not tables_only}
    known = next((name for name, reader in readers.items() if reader.recognises(source)), None)
    return known or ("log" if tables_only else None)
