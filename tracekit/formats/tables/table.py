"""The one table reader: named columns of CSV, JSON or Parquet, in batches. Nested fields are named `usage.tokens`."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
import polars as pl
import pyarrow.parquet as pq

from tracekit.common.jsonio import dumps, storable
from tracekit.common.limits import MAX_BODY_BYTES
from tracekit.formats.ingest.source import Source

Key = tuple[Any, ...]
"""Where a column is: a position in CSV, a path of names otherwise."""

Cell = Callable[[Any], str | None]
"""Gives the text of a JSON value."""

_TITLE_LINES = 50
_NESTING = 4
_FIRST_BATCH_ROWS = 1000  # few, since the first batch is also read to tell the format
_BATCH_ROWS = 20_000
_BATCH_CHARS = 4 << 20
_LEAST_ROW_BYTES = 64


@dataclass(frozen=True)
class Header:
    keys: Mapping[str, Key]
    line: int = 0
    separator: str = ""

    def find(self, name: str) -> list[str]:
        """The columns of this name, or else of this name but for letter case, spaces and punctuation."""
        return [name] if name in self.keys else [known for known in self.keys if _plain(known) == _plain(name)]


_HEADERS: WeakKeyDictionary[Source, list[Header]] = WeakKeyDictionary()  # every layout asks in turn


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def headers(source: Source) -> list[Header]:
    """What the header could be. In CSV that is any of the first lines, since a title may stand above it."""
    if source not in _HEADERS:
        _HEADERS[source] = _read_headers(source)
    return _HEADERS[source]


def _read_headers(source: Source) -> list[Header]:
    if source.is_parquet and not source.options.rows:
        schema = pl.scan_parquet(source.path, glob=False).collect_schema()
        return [Header(dict(_paths(schema)))]
    if source.has_records:
        return [Header({name: path for record in source.sample for name, path in _paths(record)})]
    lines = next(source.pieces(), "").split("\n", _TITLE_LINES)[:_TITLE_LINES]
    found = []
    for at, line in enumerate(lines, 1):
        for separator in ",;\t|" if len(line) < csv.field_size_limit() else "":
            keys: dict[str, Key] = {}
            for position, name in enumerate(next(csv.reader([line], delimiter=separator, skipinitialspace=True))):
                keys[name.strip() + " " * position * (name.strip() in keys)] = (position,)  # keeps repeats apart
            found.append(Header(keys, at, separator))
    return found


def _paths(record: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[str, Key]]:
    for name, value in record.items():
        if storable(name) != name:
            continue  # it can be neither typed nor a column's name
        path = (*above, name)
        yield ".".join(path), path
        inner = value.to_schema() if isinstance(value, pl.Struct) else value
        if isinstance(inner, Mapping) and len(path) < _NESTING:
            yield from _paths(inner, path)


def batches(
    source: Source, header: Header, columns: Sequence[str], abridged: Mapping[str, Cell] = {}
) -> Iterator[tuple[pl.Series, pl.DataFrame]]:
    """The rows' places in the file, and their columns. Values are text, or Parquet's dates and durations.

    Of a column in `abridged`, that function's text will do, and it may be given a `msgspec.Raw`. Only JSON gains by it.
    """
    keys = {f"column_{number}": header.keys[name] for number, name in enumerate(columns)}
    if source.is_parquet and not source.options.rows:
        read = _parquet_batches(source, keys)
    elif source.has_records:
        read = _json_batches(source, keys, [abridged.get(name, cell_text) for name in columns])
    else:
        read = _csv_batches(source, header, keys)
    for batch in read:
        yield batch["at"], batch.drop("at").rename(dict(zip(keys, columns, strict=True)))


def _csv_batches(source: Source, header: Header, keys: Mapping[str, Key]) -> Iterator[pl.DataFrame]:
    # One column too many catches a row with a stray separator, whose values would otherwise shift unseen.
    names = [f"c{position}" for position in range(len(header.keys) + 1)]
    at, text = header.line + 1, ""
    for number, piece in enumerate(source.pieces()):
        text += piece if number else "".join(piece.split("\n", header.line)[header.line :])
        if text.count('"') % 2 and len(text) < MAX_BODY_BYTES:
            continue  # a quoted value runs on into the next piece
        try:
            cells = pl.read_csv(
                f"{header.separator.join(names)}\n{text}".encode(),
                separator=header.separator,
                infer_schema=False,
                truncate_ragged_lines=True,
            ).with_row_index("at", at)
        except pl.exceptions.ComputeError:
            break
        if (wide := cells.filter(pl.col(names[-1]).str.strip_chars() != "")).height:
            raise source.error(f"has more values than the header has names ({len(names) - 1}).", wide["at"][0])
        yield cells.select("at", **{field: names[position] for field, (position,) in keys.items()})
        at, text = at + cells.height, ""
    if text:
        odd = (place for place, line in enumerate(text.split("\n"), at) if line.count('"') % 2)
        raise source.error("or a later one has a quotation mark out of place.", next(odd, at))


def _json_batches(source: Source, keys: Mapping[str, Key], to_cells: list[Cell]) -> Iterator[pl.DataFrame]:
    parsed = {key[0] for key, to_cell in zip(keys.values(), to_cells, strict=True) if key[1:] or to_cell is cell_text}
    records = source.records({name: Any if name in parsed else msgspec.Raw for name, *_ in keys.values()})
    schema = {"at": pl.UInt32, **dict.fromkeys(keys, pl.String)}
    rows, chars, most_rows = [], 0, _FIRST_BATCH_ROWS
    for at, record in records:
        cells = [to_cell(value_at(record, key)) for to_cell, key in zip(to_cells, keys.values(), strict=True)]
        rows.append((at, *cells))
        chars += sum(map(len, filter(None, cells)))
        if len(rows) == most_rows or chars > _BATCH_CHARS:
            yield pl.DataFrame(rows, schema, orient="row")
            rows, chars, most_rows = [], 0, min(2 * most_rows, _BATCH_ROWS)
    if rows:
        yield pl.DataFrame(rows, schema, orient="row")


def value_at(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def cell_text(value: Any) -> str | None:
    return None if value is None else storable(value) if isinstance(value, str) else dumps(value).decode()


def _parquet_batches(source: Source, keys: Mapping[str, Key]) -> Iterator[pl.DataFrame]:
    at = 0
    with pq.ParquetFile(source.path) as file:
        for batch in file.iter_batches(_rows_at_a_time(file), columns=list({path[0] for path in keys.values()})):
            stored = pl.DataFrame(batch)
            columns = (_parquet_column(stored, path).alias(field) for field, path in keys.items())
            yield pl.DataFrame(list(columns)).with_row_index("at", at)
            at += stored.height


def _rows_at_a_time(file: pq.ParquetFile) -> int:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return max(_BATCH_CHARS // max(row_bytes, _LEAST_ROW_BYTES), 1)


def _parquet_column(stored: pl.DataFrame, path: Key) -> pl.Series:
    values: pl.Series = stored[path[0]]
    for name in path[1:]:
        values = values.struct[name]
    if values.dtype.is_nested():
        return pl.Series(list(map(cell_text, values.to_list())), dtype=pl.String)
    return values if values.dtype in (pl.Datetime, pl.Duration) else values.cast(pl.String)
