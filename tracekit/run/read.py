"""Opens a run folder as lazy polars frames."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from tracekit.common.errors import InputError, require_utf8
from tracekit.common.outputs import StrPath
from tracekit.run.schema import FORMAT_VERSION, TABLES, RunInfo


@dataclass(frozen=True)
class Run:
    path: Path
    info: RunInfo
    requests: pl.LazyFrame
    chunks: pl.LazyFrame
    server: pl.LazyFrame


class _Version(msgspec.Struct):
    format_version: int


def open_run(folder: StrPath) -> Run:
    path = Path(folder)
    require_utf8(path, f"The name {path}")
    try:
        text = (path / "run.json").read_bytes()
        version = msgspec.json.decode(text, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has run format {version}, newer than {FORMAT_VERSION}. Upgrade tracekit.")
        info = msgspec.json.decode(text, type=RunInfo)
    except OSError:
        raise InputError(f'{path} is not a run folder: it has no run.json. "tracekit replay" makes one.') from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path / 'run.json'} is damaged: {error}.") from None
    tables = {table: _scan(path, table) for table in TABLES}
    if info.target.mixed_metrics:
        tables["server"] = tables["server"].filter(~pl.col("url").is_in(info.target.mixed_metrics))
    return Run(path, info, **tables)


def _scan(run: Path, table: str) -> pl.LazyFrame:
    # A run killed between the two renames of its final merge has only the old folder.
    folder = run / table if (run / table).exists() else run / f".{table}.old"
    parts = sorted(folder.glob("[!.]*.parquet"))
    for part in parts:
        if not _is_part_of(table, part):
            raise InputError(f"{part} is damaged. Move it out of the folder to read the rest of the run.")
    empty = pl.DataFrame(TABLES[table].empty_table())
    if not parts:
        return empty.lazy()
    # A run of an earlier release lacks the columns that were added since, and they read as null.
    return pl.scan_parquet(parts, glob=False, schema=empty.schema, missing_columns="insert", extra_columns="ignore")


def _is_part_of(table: str, part: Path) -> bool:
    try:
        return TABLES[table].names[0] in pl.scan_parquet(part, glob=False).collect_schema()
    except (pl.exceptions.PolarsError, OSError):
        return False
