"""Writes a run folder. Every file appears whole, by rename, so a killed run is readable."""

import itertools
import os
import re
import shutil
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.common.outputs import whole_file, whole_folder
from tracekit.run.schema import TABLES, RunInfo

_MERGED_GROUP_ROWS = 64 * 1024
_MERGED_GROUP_BYTES = 16 << 20
_RESERVE, _RESERVE_BYTES = ".reserve", 32 << 10  # room on a full disk to say that it was full
_TABLE = "|".join(TABLES)
_OWN_FILE = re.compile(
    rf"\.+reserve(\.partial)?|\.?run\.json(\.partial)?|\.?({_TABLE})(\.old|\.new)?(/\.?part-\d+\.parquet(\.partial)?)?"
)

NewParent = AbstractContextManager[Path] | None
"""A `whole_folder` for the folder that holds a first run, which is then replaced only once that run has begun."""


def is_run(path: Path) -> bool:
    """Whether this is a run folder that holds nothing but what tracekit wrote."""
    info = path / "run.json"
    if not info.is_file() or b'"tracekit-run"' not in info.read_bytes():
        return False
    return all(_OWN_FILE.fullmatch(file.relative_to(path).as_posix()) for file in path.rglob("*"))


def new_folder(label: str) -> Path:
    """An unused name under runs/."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    names = (stem if attempt == 1 else f"{stem}-{attempt}" for attempt in itertools.count(1))
    return next(Path("runs", name) for name in names if not any(Path("runs").glob(f"*{name}*")))


class RunWriter:
    def __init__(self, folder: Path, info: RunInfo, new_parent: NewParent = None) -> None:
        """Start a run in place of `folder`, which the caller has claimed."""
        self._numbers = itertools.count()
        with new_parent or nullcontext(folder.parent) as parent, whole_folder(parent / folder.name) as self.folder:
            self.write_info(info)
            with whole_file(self.folder / _RESERVE) as partial:
                partial.write_bytes(os.urandom(_RESERVE_BYTES))
            for table, schema in TABLES.items():
                (self.folder / table).mkdir()
                self.write_table(table, schema.empty_table())
        self.folder = folder

    def write_info(self, info: RunInfo) -> None:
        with whole_file(self.folder / "run.json") as partial:
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(info)))

    def write_last_info(self, info: RunInfo) -> None:
        (self.folder / _RESERVE).unlink(missing_ok=True)
        self.write_info(info)

    def write_part(self, table: str, parquet: bytes) -> None:
        with whole_file(self.folder / table / f"part-{next(self._numbers):08}.parquet") as partial:
            partial.write_bytes(parquet)

    def write_table(self, table: str, rows: pa.Table) -> None:
        buffer = pa.BufferOutputStream()
        pq.write_table(rows, buffer, store_schema=False)
        self.write_part(table, buffer.getvalue())

    def merge_parts(self) -> None:
        """Replace each table's small parts by one file. Folders are swapped, so no reader sees a row twice."""
        for table, schema in TABLES.items():
            parts, merged, old = (self.folder / name for name in (table, f".{table}.new", f".{table}.old"))
            merged.mkdir()
            try:
                _concatenate(sorted(parts.glob("part-*.parquet")), merged / "part-00000000.parquet", schema)
            except BaseException:
                shutil.rmtree(merged)
                raise
            parts.rename(old)
            merged.rename(parts)
            shutil.rmtree(old)
        pa.default_memory_pool().release_unused()  # the report comes next, and allocates elsewhere


def update_requests(folder: Path, columns: pl.DataFrame) -> None:
    """Fill in some columns of a finished run's requests, by `id`."""
    for part in sorted((folder / "requests").glob("part-*.parquet")):
        rows = pl.scan_parquet(part, glob=False).drop(columns.drop("id").columns)
        rows = rows.join(columns.lazy(), on="id", how="left", maintain_order="left").select(TABLES["requests"].names)
        with whole_file(part) as partial:
            rows.sink_parquet(partial, row_group_size=_MERGED_GROUP_ROWS)


def _concatenate(parts: list[Path], output: Path, schema: pa.Schema) -> None:
    with pq.ParquetWriter(output, schema, compression="zstd", store_schema=False) as writer:
        held: list[pa.Table] = []
        rows = size = 0
        for part in parts:
            held.append(pq.ParquetFile(part).read(use_threads=False))
            rows, size = rows + held[-1].num_rows, size + held[-1].nbytes
            if rows >= _MERGED_GROUP_ROWS or size >= _MERGED_GROUP_BYTES or part is parts[-1]:
                writer.write_table(pa.concat_tables(held))
                held, rows, size = [], 0, 0
