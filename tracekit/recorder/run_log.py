"""Writes recorded traffic as a run, while it is recorded. `finish_run` later adds what only the whole trace shows."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tracekit.common.errors import TracekitError
from tracekit.common.jsonio import dumps, loads, storable
from tracekit.common.secrets import SECRET_NAME, error_without, query_pairs, without
from tracekit.link.capture import Capture
from tracekit.link.replies import RecordedReply, decoded
from tracekit.run.schema import CHUNKS, REQUESTS, TABLES, RecordingInfo, RunInfo, TargetInfo, TraceInfo
from tracekit.run.timing import Columns, append_row
from tracekit.run.write import RunWriter
from tracekit.wire.credentials import without_credentials
from tracekit.wire.reply import OUTPUT_KINDS

MOMENTS = {
    "requests": [
        *("planned_ns", "due_ns", "released_ns", "sent_ns", "upload_end_ns"),
        *("first_token_ns", "first_answer_ns", "last_token_ns", "end_ns"),
    ],
    "chunks": ["at_ns", "read_ns"],
}
"""The columns that count from the run's start, by table."""

_PART_S, _PART_CHUNKS = 5, 1 << 16
_SHORTEST_SECRET = 8  # a placeholder such as EMPTY is an ordinary word too
_MAX_REPLICA_CHARS = 200
_ONE_WORD = re.compile("[A-Za-z_]{1,32}")
_KIND, _TEXT, _DATA = (CHUNKS.get_field_index(name) for name in ("kind", "text", "data"))


class RunLog:
    """The folder is made at the first request, so that a recording of nothing replaces nothing."""

    def __init__(self, folder: Path, recording: RecordingInfo, *, text: bool, replica_header: str | None) -> None:
        self._folder, self._has_text, self._replica_header = folder, text, (replica_header or "").lower()
        self._info = RunInfo(
            options={"replica_header": replica_header if text else None},
            target=TargetInfo(urls=[]),
            trace=TraceInfo(
                name="an unfinished recording", digest="", requests=0, duration_ns=0, generated_prompts=False
            ),
            kernel_stamps=recording.by == "wire",
            recording=recording,
        )
        self._writer: RunWriter | None = None
        self._rows: dict[str, Columns] = {table: [[] for _ in TABLES[table]] for table in ("chunks", "requests")}
        self._numbers: dict[str, dict[str, int]] = {"server": {}, "replica": {}}
        self._written_at = time.monotonic()
        self.problem = ""
        self.start_at(time.monotonic_ns(), time.time_ns())

    def start_at(self, zero_ns: int, unix_ns: int) -> None:
        """Says when the run begins, on the captures' clock and on the calendar's."""
        self.zero_ns, self._info.start_unix_ns = zero_ns, unix_ns if self._has_text else 0

    def add(self, capture: Capture, reply: RecordedReply, row: Mapping[str, Any], *, is_in_trace: bool) -> None:
        """`row` is the request's row of the journal. Recorded traffic was due when it was sent."""
        if self.problem:
            return
        reply.replica = storable(capture.reply_headers.get(self._replica_header, ""))[:_MAX_REPLICA_CHARS] or None
        request = dict.fromkeys(REQUESTS.names) | reply.columns()
        request |= {name: row[name] for name in ("id", "session", "group", "api", "model")}
        request |= dict.fromkeys(("planned_ns", "due_ns", "released_ns"), capture.start_ns)
        request |= {"url": capture.server, "worker": 0, "measured": True, "asked_input_tokens": row["input_tokens"]}
        request["arrival_ns"] = capture.start_ns - self.zero_ns if is_in_trace else None
        chunks = reply.chunk_columns
        if self._has_text:
            _hide_credentials(capture, request, chunks)
        else:
            self._remove_text(request)
            chunks[_TEXT] = chunks[_DATA] = []
        append_row(self._rows["requests"], request.values())
        for column, values in zip(self._rows["chunks"], chunks, strict=True):
            column += values
        self.write_if_due()

    def write_if_due(self) -> None:
        if time.monotonic() - self._written_at > _PART_S or len(self._rows["chunks"][0]) > _PART_CHUNKS:
            self._write()

    def close(self) -> None:
        self._write()

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if not self._rows["requests"][0]:
            return
        try:
            if self._writer is None:
                self._info.target.urls = sorted(set(self._rows["requests"][REQUESTS.get_field_index("url")]))
                self._writer = RunWriter(self._folder, self._info)
            for table, columns in self._rows.items():
                self._writer.write_part(table, _parquet_of(self._as_table(table, columns)))
        except (TracekitError, OSError) as error:  # the trace matters more, and goes on
            self.problem = f"The run ends here. {error}"
            self._info.ended, self._info.error = "disk_full", "It holds only the first part of the recording."
            with suppress(TracekitError, OSError):
                if self._writer:
                    self._writer.write_last_info(self._info)
        for columns in self._rows.values():
            for column in columns:
                column.clear()

    def _as_table(self, table: str, columns: Columns) -> pa.Table:
        arrays = []
        for field, values in zip(TABLES[table], columns, strict=True):
            array = pa.array(values, field.type) if values else pa.nulls(len(columns[0]), field.type)
            arrays.append(pc.subtract(array, self.zero_ns) if field.name in MOMENTS[table] else array)
        return pa.Table.from_arrays(arrays, schema=TABLES[table])

    def _remove_text(self, request: dict[str, Any]) -> None:
        """A server's own words can quote the prompt, and its ids and addresses name things."""
        request |= {"error": None, "response_id": None, "group": None}
        if not _ONE_WORD.fullmatch(request.get("finish_reason") or ""):
            request["finish_reason"] = None
        for column, kind in (("url", "server"), ("replica", "replica")):
            if name := request[column]:
                numbers = self._numbers[kind]
                request[column] = f"{kind}-{numbers.setdefault(name, len(numbers))}"


def _parquet_of(rows: pa.Table) -> bytes:
    """In the quickest way, since `finish_run` packs it again."""
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, compression="lz4", use_dictionary=False, write_statistics=False, store_schema=False)
    parquet: bytes = sink.getvalue()
    return parquet


def _hide_credentials(capture: Capture, request: dict[str, Any], chunks: Columns) -> None:
    """Servers echo keys in errors, and the Responses API echoes a request's tools with their keys."""
    secrets = _secrets_of(capture, has_failed=request["status"] == "failed")
    payloads = chunks[_DATA]
    for at in [at for at, kind in enumerate(chunks[_KIND]) if kind not in OUTPUT_KINDS]:
        with suppress(ValueError):
            frame = loads(payloads[at])
            if (cleaned := without_credentials(frame)) is not frame:
                payloads[at] = dumps(cleaned)
    everything = b"".join(payloads)
    if echoed := [secret for secret in secrets if secret.encode() in everything]:
        for column in (_TEXT, _DATA):
            chunks[column] = [without(echoed, value) for value in chunks[column]]
    for name in ("response_id", "finish_reason", "replica"):
        request[name] = without(secrets, request[name])
    request["error"] = request["error"] and storable(error_without(secrets, request["error"]))


def _secrets_of(capture: Capture, *, has_failed: bool) -> list[str]:
    """The longest first. Only an error quotes a body other than as JSON, so only then is the body searched."""
    named = [*capture.headers.items(), *query_pairs(capture.query)]
    values = [value for name, value in named if SECRET_NAME.search(name)]
    if has_failed:
        body = loads(b"".join(decoded(capture.body, capture.headers.get("content-encoding", ""))))
        values += set(_strings_in(body)) - set(_strings_in(without_credentials(body)))
    # Of "Bearer KEY" or "name=KEY; other=KEY", a server may echo only the key.
    parts = {*values, *(part for value in values for part in re.split("[ ;]+(?:\\w+=)?|^\\w+=", value))}
    return sorted((storable(part) for part in parts if len(part) >= _SHORTEST_SECRET), key=len, reverse=True)


def _strings_in(body: object) -> Iterator[str]:
    unseen = [body]
    while unseen:
        value = unseen.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
