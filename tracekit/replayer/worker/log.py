"""Turns rows into Parquet parts in memory, in steps short enough to fit between two sends. No disk is touched."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.common.secrets import error_without, without
from tracekit.common.units import MS
from tracekit.run.schema import TABLES
from tracekit.run.timing import Columns, append_row

_PART_NS = 1000 * MS
_PART_GROUPS = 16  # closing a part takes time for each row group in it
_OVERDUE_NS = 100 * MS
_COLUMNS_FROM_THE_SERVER = ("text", "data", "response_id", "finish_reason", "model", "replica")
_UNKNOWN_REQUEST = dict.fromkeys(TABLES["requests"].names)

OnPart = Callable[[str, memoryview, list[int]], None]
"""Takes the table's name, the part, and the ids of the requests that it ends."""


class _Table:
    def __init__(self, name: str, group_rows: int, secrets: Sequence[str], on_part: OnPart) -> None:
        self._name, self._schema, self._secrets, self._on_part = name, TABLES[name], secrets, on_part
        self._fields = [(field.name, field.type) for field in self._schema]
        self.columns: Columns = [[] for _ in self._fields]
        self.group_rows = group_rows
        self._writer: pq.ParquetWriter | None = None
        self._sink: pa.BufferOutputStream | None = None
        self._groups = 0
        self._ids: list[int] = []

    def write_group(self) -> Iterator[None]:
        if not self.columns[0]:
            return
        columns, arrays = self.columns.copy(), []
        self.columns[:] = [[] for _ in columns]
        self._ids += columns[0] if self._name == "requests" else ()
        for values, (name, kind) in zip(columns, self._fields, strict=True):
            array = pa.array(values, kind)
            if self._secrets and name in _COLUMNS_FROM_THE_SERVER and self._holds_a_secret(array):
                array = pa.array([without(self._secrets, value) for value in values], kind)
            arrays.append(array)
            values.clear()
            yield
        if self._writer is None:
            self._sink = pa.BufferOutputStream()
            self._writer = pq.ParquetWriter(
                self._sink,
                self._schema,
                compression="lz4",
                use_dictionary=False,
                write_statistics=False,
                store_schema=False,
            )
            yield
        self._writer.write_table(pa.Table.from_arrays(arrays, schema=self._schema))
        self._groups += 1
        yield
        if self._groups >= _PART_GROUPS:
            yield from self.close_part()

    def close_part(self) -> Iterator[None]:
        if self._writer and self._sink:
            self._writer.close()
            self._on_part(self._name, memoryview(self._sink.getvalue()), self._ids)
            self._writer, self._sink, self._groups, self._ids = None, None, 0, []
            yield

    def _holds_a_secret(self, array: pa.Array) -> bool:
        joined = bytes(array.buffers()[2] or b"")
        return any(secret.encode() in joined for secret in self._secrets)


class Log:
    def __init__(self, secrets: Sequence[str], on_part: OnPart) -> None:
        self._chunks = _Table("chunks", 1024, secrets, on_part)
        self._requests = _Table("requests", 256, secrets, on_part)
        self._secrets = secrets
        self.chunk_columns = self._chunks.columns
        self._close_ns = _PART_NS
        self._steps: Iterator[None] | None = None

    def add_request(self, columns: dict[str, Any]) -> None:
        if error := columns.get("error"):
            columns["error"] = error_without(self._secrets, error)
        append_row(self._requests.columns, (_UNKNOWN_REQUEST | columns).values())

    def is_pressing(self, now_ns: int) -> bool:
        """Whether its next step can wait no longer for a gap between sends."""
        return now_ns > self._close_ns + _OVERDUE_NS or self._fuller_than(1.5) is not None

    def step(self, now_ns: int) -> bool:
        """Do one small piece of writing, and tell whether there was any."""
        if self._steps is None:
            if now_ns >= self._close_ns:
                self._steps = self._close_parts(now_ns)
            elif table := self._fuller_than(1):
                self._steps = table.write_group()
            else:
                return False
        if next(self._steps, True):
            self._steps = None
        return True

    def finish(self) -> None:
        for steps in (self._steps or (), self._close_parts(0)):
            for _ in steps:
                pass

    def _fuller_than(self, groups: float) -> _Table | None:
        for table in (self._requests, self._chunks):
            if len(table.columns[0]) >= groups * table.group_rows:
                return table
        return None

    def _close_parts(self, now_ns: int) -> Iterator[None]:
        yield from self._requests.write_group()
        yield from self._chunks.write_group()
        yield from self._chunks.close_part()
        yield from self._requests.close_part()
        self._close_ns = now_ns + _PART_NS
