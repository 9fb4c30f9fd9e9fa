"""Writes a trace: validated, in arrival order, with every column, and whole or not at all."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import orjson
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.common.outputs import StrPath, claim, whole_file
from tracekit.trace.read import Trace
from tracekit.trace.schema import COLUMNS, FORMAT_VERSION, METADATA_KEY

# A dictionary stores each distinct value once, which is how shared tools and system prompts take no room.
_IN_DICTIONARIES = [
    *("group", "api", "model", "tokens_source", "status", "tools", "options"),
    *("added.list.element.role", "added.list.element.json"),
]
_RISING = ["id", "arrival_ns"]
_SPELLED_OUT_BYTES = 64 << 20  # at a time; rows that share their tools each get a copy on the way to the file


def is_trace(path: Path) -> bool:
    """Whether tracekit wrote this file."""
    try:
        return path.is_file() and METADATA_KEY in (pq.read_metadata(path).metadata or {})
    except (pa.ArrowException, OSError):
        return False


def claim_trace(output: StrPath, *, force: bool, inputs: Iterable[StrPath] = ()) -> AbstractContextManager[Path]:
    return claim(output, force=force, ours=is_trace, inputs=inputs)


def write_trace(rows: pl.DataFrame, path: Path, origin: Mapping[str, object]) -> None:
    """Write any valid trace to a claimed path. A file with text is for its owner's eyes only."""
    trace = Trace(rows, name=str(path))
    has_text = "options" in rows.columns and rows["options"].null_count() < rows.height
    with whole_file(path, private=has_text) as partial:
        write_rows(trace.batches(generate=False), partial, origin)


def write_batches(batches: Iterable[pl.DataFrame], path: Path, origin: Mapping[str, object], *, has_text: bool) -> None:
    """The same for a trace that is not in memory. Its rows come in order, with every column and no credentials."""
    with whole_file(path, private=has_text) as partial:
        write_rows(batches, partial, origin)
        Trace(partial, name=str(path))  # which checks its numbers and its graph


def write_rows(batches: Iterable[pl.DataFrame], file: Path | IO[bytes], origin: Mapping[str, object] = {}) -> None:
    """As they are, with no check."""
    with pq.ParquetWriter(
        file,
        COLUMNS,
        compression="zstd",
        use_dictionary=_IN_DICTIONARIES,
        dictionary_pagesize_limit=1 << 30,
        column_encoding=dict.fromkeys(_RISING, "DELTA_BINARY_PACKED"),
        write_statistics=_RISING,
        store_schema=False,
    ) as writer:
        writer.add_key_value_metadata(
            {METADATA_KEY: orjson.dumps({"format_version": FORMAT_VERSION, "origin": origin})}
        )
        for batch in batches:
            rows_at_a_time = batch.height * _SPELLED_OUT_BYTES // max(int(batch.estimated_size()), 1)
            for rows in batch.iter_slices(max(rows_at_a_time, 1)):
                writer.write_table(rows.to_arrow().cast(COLUMNS))
