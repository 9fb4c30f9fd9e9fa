"""A recording in progress: a header and then one line of JSON per finished request.

Each message and tool list is written once, in the `texts` of the first line that needs it, and named by its number.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.link.assemble import LINKS, assemble
from tracekit.trace.history import Row
from tracekit.trace.nested import edit_field
from tracekit.trace.validate import DTYPES

_VERSION = 1
_OPENING = b'{"tracekit_journal":'
_HEADER_BYTES = 4096
_TEXTS_KEPT = 20_000  # one that has not been used for so many others is written again
_READ_BYTES = 8 << 20

_MESSAGE: Any = DTYPES["added"].inner.to_schema()  # type: ignore[attr-defined]
_TEXT_NUMBERS = {"tools": pl.Int64, "added": pl.List(pl.Struct({"json": pl.Int64}))}
_CONTENT: dict[str, Any] = {name: kind for name, kind in DTYPES.items() if name not in (*LINKS, "interarrival_ns")}
_CONTENT |= {"tools": pl.Int64, "added": pl.List(pl.Struct(_MESSAGE | {"json": pl.Int64})), "texts": pl.List(pl.String)}


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


def start_journal(path: Path, origin: Mapping[str, object]) -> None:
    """Raises FileExistsError rather than replace anything but a journal with no requests."""
    if is_journal(path) and path.stat().st_size < _HEADER_BYTES and path.read_bytes().count(b"\n") == 1:
        path.unlink()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(_header(origin))


def temporary_journal() -> IO[bytes]:
    """A file with no name, for a `JournalWriter` and then a `Journal`."""
    file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
    file.write(_header({}))
    return file


def _header(origin: Mapping[str, object]) -> bytes:
    return orjson.dumps({"tracekit_journal": _VERSION, "origin": origin}, option=orjson.OPT_APPEND_NEWLINE)


class JournalWriter:
    def __init__(self, journal: Path | IO[bytes]) -> None:
        self._file = journal.open("r+b", buffering=0) if isinstance(journal, Path) else journal
        self._size = self._file.seek(0, os.SEEK_END)
        self._texts = 0
        self._numbers: dict[int, int] = {}  # by the text's hash
        self._older_numbers: dict[int, int] = {}

    def append(self, row: Row) -> None:
        """Writes a row of the linker's. After an OSError the journal is as it was, and can go on."""
        if len(self._numbers) > _TEXTS_KEPT:
            self._numbers, self._older_numbers = {}, self._numbers
        new: dict[str, int] = {}

        def number(text: str) -> int:
            known = self._numbers.get(hash(text), self._older_numbers.get(hash(text)))
            if known is None:
                return new.setdefault(text, self._texts + len(new))
            self._numbers[hash(text)] = known
            return known

        line = {name: value for name, value in row.items() if value is not None}
        if "added" in line:
            line["added"] = [sent | {"json": number(sent["json"])} if "json" in sent else sent for sent in row["added"]]
        if "tools" in line:
            line["tools"] = number(row["tools"])
        line["texts"] = list(new)
        encoded = orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
        data = memoryview(encoded)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            self._file.seek(self._size)
            self._file.truncate()
            raise
        self._size += len(encoded)
        self._texts += len(new)
        self._numbers.update((hash(text), at) for text, at in new.items())

    def close(self) -> None:
        self._file.close()


def is_journal(path: StrPath) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_OPENING)) == _OPENING
    except OSError:
        return False


def read_journal(path: StrPath) -> pl.DataFrame:
    """The trace that a journal holds, with all the columns. It has no rows if no request had finished."""
    with open(path, "rb") as file:
        journal = Journal(file, str(path))
        journal.start_at_zero()
        return journal.frame()


class Journal:
    """Reads a journal twice: for the links of all its rows, and then for their content, a batch at a time."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        links, used = [pl.DataFrame(schema=LINKS)], []
        with self._reading():
            for rows in self._parts(LINKS | _TEXT_NUMBERS):
                links.append(rows.select(*LINKS))
                used.append(_texts_used(rows).to_numpy())
            self.links = assemble(pl.concat(links))
            # By a text's number, the last part that uses it.
            self._last_use = np.zeros(max((numbers.max(initial=-1) for numbers in used), default=-1) + 1, np.int32)
            for part, numbers in enumerate(used):
                self._last_use[numbers] = part

    def start_at_zero(self) -> None:
        self.links = self.links.with_columns(pl.col("arrival_ns") - pl.min("arrival_ns"))

    def close(self) -> None:
        self._file.close()

    def frame(self) -> pl.DataFrame:
        return pl.concat([pl.DataFrame(schema=DTYPES), *self.batches()])

    def batches(self) -> Iterator[pl.DataFrame]:
        """The trace in order of arrival. Lines are in order of end, so a row waits for those that arrived earlier."""
        lines = self.links["line"].to_numpy()
        place_of_line, lines_needed = np.argsort(lines), np.maximum.accumulate(lines)
        waiting, lines_read, given = None, 0, 0
        with self._reading():
            for rows in self._content():
                rows = rows.with_columns(place=place_of_line[lines_read : lines_read + rows.height])
                lines_read += rows.height
                waiting = rows if waiting is None else pl.concat([waiting, rows])
                if not waiting["place"].is_sorted():
                    waiting = waiting.sort("place")
                if ready := int(np.searchsorted(lines_needed, lines_read)) - given:
                    yield self._with_links(waiting.head(ready), given)
                    waiting, given = waiting.slice(ready) if ready < waiting.height else None, given + ready

    def _with_links(self, rows: pl.DataFrame, start: int) -> pl.DataFrame:
        ids = self.links["id"]

        def if_present(requests: pl.Series, _: object) -> pl.Series:
            return requests.set(~requests.is_in(ids.implode()).fill_null(True), None)

        rows = rows.hstack(self.links.slice(start, rows.height)).with_columns(
            pl.col("measured").fill_null(True),
            status=pl.when("is_retried").then(pl.lit("retried")).otherwise("status"),
        )
        if len(ids) <= ids.max() - ids.min():  # type: ignore[operator]  # some requests were not recorded
            rows = rows.with_columns(edit_field(rows["added"], "reply_to", if_present))
        return rows.select(DTYPES.names())

    def _content(self) -> Iterator[pl.DataFrame]:
        """Each part's rows, with texts in place of their numbers."""
        needed_later: dict[int, str] = {}
        first_number = 0
        for part, rows in enumerate(self._parts(_CONTENT)):
            own = rows["texts"].explode(empty_as_null=False, keep_nulls=False)
            used = _texts_used(rows)
            older = used.filter(used < first_number).to_list()
            texts = pl.concat([pl.Series([needed_later[number] for number in older], dtype=pl.String), own])
            numbers = np.r_[older, first_number + np.arange(len(own))].astype(np.int64)
            yield _with_texts(rows.drop("texts"), numbers, texts)

            for number in older:
                if self._last_use[number] == part:
                    del needed_later[number]
            lasting = np.flatnonzero(self._last_use[first_number : first_number + len(own)] > part)
            needed_later.update(zip((first_number + lasting).tolist(), own.gather(lasting), strict=True))
            first_number += len(own)

    def _parts(self, schema: dict[str, Any]) -> Iterator[pl.DataFrame]:
        file = self._file
        file.seek(0)
        if (version := orjson.loads(file.readline())["tracekit_journal"]) != _VERSION:
            raise InputError(f"{self._name} is a journal of format {version}, not {_VERSION}. Upgrade tracekit.")
        while data := file.read(_READ_BYTES) + file.readline():
            last_line = data.rfind(b"\n") + 1
            if not _is_json(data[last_line:]):  # a kill can tear it
                data = data[:last_line]
            if data and not data.isspace():
                yield pl.read_ndjson(data, schema=schema)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, ValueError, LookupError, TypeError):
            self._file.seek(0)
            if bad := next((number for number, line in enumerate(self._file, 1) if not _is_json(line)), None):
                mend = f"Its line {bad} is not JSON; the lines before it can be imported on their own."
            else:
                mend = "Lines were changed or taken out; import it as it was written."
            raise InputError(f"{self._name} is a damaged journal. {mend}") from None


def _texts_used(rows: pl.DataFrame) -> pl.Series:
    """Their numbers, in rising order."""
    in_messages = rows["added"].explode(empty_as_null=False, keep_nulls=False).struct["json"]
    return pl.concat([in_messages, rows["tools"]]).drop_nulls().unique().sort()


def _with_texts(rows: pl.DataFrame, numbers: np.ndarray, texts: pl.Series) -> pl.DataFrame:
    def look_up(wanted: pl.Series, _: object = None) -> pl.Series:
        places = pl.Series(np.searchsorted(numbers, wanted.fill_null(0).to_numpy())).set(wanted.is_null(), None)
        return texts.gather(places)  # which shares the bytes, so a text that many rows name takes its room once

    return rows.with_columns(edit_field(rows["added"], "json", look_up), tools=look_up(rows["tools"]))


def _is_json(line: bytes) -> bool:
    try:
        orjson.loads(line.strip() or b"0")
    except ValueError:
        return False
    return True
