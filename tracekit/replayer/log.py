"""Turns rows into Parquet parts in memory, in steps short enough to fit between two sends. No disk is touched."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.replayer.secrets import without
from tracekit.run.schema import CHUNKS, REQUESTS
from tracekit.units import MS

_PART_NS = 1000 * MS
_PART_GROUPS = 64  # closing a part takes time for each row group in it
_CHUNKS_PER_GROUP = 512
_REQUESTS_PER_GROUP = 256
_COLUMNS_FROM_THE_SERVER = ("text", "data", "error", "response_id", "finish_reason")

OnPart = Callable[[str, memoryview, list[int]], None]
"""Takes the table's name, the part, and the ids of the requests that it ends."""


class _Table:
    def __init__(self, name: str, schema: pa.Schema, secrets: Sequence[str], on_part: OnPart) -> None:
        self._name, self._schema, self._secrets, self._on_part = name, schema, secrets, on_part
        self._fields = [(field.name, field.type) for field in schema]
        self._writer: pq.ParquetWriter | None = None
        self._sink: pa.BufferOutputStream | None = None
        self.groups = 0
        self.ids: list[int] = []

    def write(self, column: Callable[[int, str], list[Any]]) -> Iterator[None]:
        arrays = []
        for place, (name, kind) in enumerate(self._fields):
            values = column(place, name)
            array = pa.array(values, kind)
            if self._secrets and name in _COLUMNS_FROM_THE_SERVER and self._holds_a_secret(array):
                array = pa.array([without(self._secrets, value) for value in values], kind)
            arrays.append(array)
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
        self._writer.write_batch(pa.RecordBatch.from_arrays(arrays, schema=self._schema))
        self.groups += 1
        yield

    def close_part(self) -> Iterator[None]:
        if self._writer and self._sink:
            self._writer.close()
            self._on_part(self._name, memoryview(self._sink.getvalue()), self.ids)
            self._writer, self._sink, self.groups, self.ids = None, None, 0, []
            yield

    def _holds_a_secret(self, array: pa.Array) -> bool:
        joined = bytes(array.buffers()[2] or b"")
        return any(secret.encode() in joined for secret in self._secrets)


class Log:
    def __init__(self, secrets: Sequence[str], on_part: OnPart) -> None:
        self.chunk_rows: list[Any] = []  # flat, so that a column is one slice
        self.request_rows: list[dict[str, Any]] = []
        self._chunks = _Table("chunks", CHUNKS, secrets, on_part)
        self._requests = _Table("requests", REQUESTS, secrets, on_part)
        self._close_ns = _PART_NS
        self._steps: Iterator[None] | None = None

    def is_pressing(self, now_ns: int) -> bool:
        """Whether its next step can wait no longer for a gap between sends."""
        return (
            len(self.chunk_rows) > 2 * _CHUNKS_PER_GROUP * len(CHUNKS)
            or len(self.request_rows) > _REQUESTS_PER_GROUP
            or now_ns > self._close_ns + 100 * MS
        )

    def step(self, now_ns: int) -> bool:
        """Do one small piece of writing, and tell whether there was any."""
        if self._steps is None:
            if now_ns >= self._close_ns:
                self._steps = self._close_parts(now_ns)
            elif len(self.chunk_rows) >= _CHUNKS_PER_GROUP * len(CHUNKS):
                self._steps = self._write_chunks()
            elif len(self.request_rows) >= _REQUESTS_PER_GROUP:
                self._steps = self._write_requests()
            else:
                return False
        if next(self._steps, True):
            self._steps = None
        return True

    def finish(self) -> None:
        for steps in (self._steps or (), self._close_parts(0)):
            for _ in steps:
                pass

    def _close_parts(self, now_ns: int) -> Iterator[None]:
        yield from self._write_requests()
        yield from self._write_chunks()
        yield from self._chunks.close_part()
        yield from self._requests.close_part()
        self._close_ns = now_ns + _PART_NS

    def _write_chunks(self) -> Iterator[None]:
        if rows := self.chunk_rows.copy():
            self.chunk_rows.clear()
            yield from self._chunks.write(lambda place, _: rows[place :: len(CHUNKS)])
        if self._chunks.groups >= _PART_GROUPS:
            yield from self._chunks.close_part()

    def _write_requests(self) -> Iterator[None]:
        rows, self.request_rows = self.request_rows, []
        if rows:
            self._requests.ids += [row["id"] for row in rows]
            yield from self._requests.write(lambda _, name: [row.get(name) for row in rows])
