"""A recording in progress: a header and then one line of JSON per finished request.

Each message and tool list is written once, in the `texts` of the first line that needs it, and named by its number.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.link.assemble import LINKED, assemble
from tracekit.trace.history import Row
from tracekit.trace.nested import edit_field

_VERSION = 1
_OPENING = b'{"tracekit_journal":'
_HEADER_BYTES = 4096
_TEXTS_KEPT = 20_000
_READ_BYTES = 16 << 20


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


def start_journal(path: Path, origin: Mapping[str, object]) -> None:
    """Raises FileExistsError rather than replace anything but a journal with no requests."""
    if is_journal(path) and path.stat().st_size < _HEADER_BYTES and path.read_bytes().count(b"\n") == 1:
        path.unlink()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(orjson.dumps({"tracekit_journal": _VERSION, "origin": origin}, option=orjson.OPT_APPEND_NEWLINE))


class JournalWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("r+b", buffering=0)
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

        added = [{**sent, "json": number(sent["json"])} if "json" in sent else sent for sent in row["added"]]
        line = {**row, "added": added, "tools": row["tools"] and number(row["tools"]), "texts": list(new)}
        data = memoryview(orjson.dumps({k: v for k, v in line.items() if v is not None}) + b"\n")
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:
            self._file.seek(self._size)
            self._file.truncate()
            raise
        self._size, self._texts = self._file.tell(), self._texts + len(new)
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
    schema: dict[str, Any] = dict(pl.DataFrame(LINKED.empty_table()).schema)
    message = schema["added"].inner.to_schema() | {"json": pl.Int64}
    schema |= {"added": pl.List(pl.Struct(message)), "tools": pl.Int64, "texts": pl.List(pl.String)}
    parts = [pl.DataFrame(schema=schema)]
    try:
        with open(path, "rb") as file:
            if (version := orjson.loads(file.readline())["tracekit_journal"]) != _VERSION:
                raise InputError(f"{path} is a journal of format {version}, not {_VERSION}. Upgrade tracekit.")
            while data := file.read(_READ_BYTES) + file.readline():
                whole, _, last = data.rpartition(b"\n")
                if (whole := data if _is_json(last) else whole).strip():  # a kill can tear the last line
                    parts.append(pl.read_ndjson(whole, schema=schema))
        rows = pl.concat(parts)
        # A gather shares the strings' bytes, so a text that many rows name takes its room once.
        texts = rows["texts"].explode(empty_as_null=False, keep_nulls=False)
        added = edit_field(rows["added"], "json", lambda numbers, _: texts.gather(numbers))
        return assemble(rows.with_columns(added, tools=texts.gather(rows["tools"])))
    except (pl.exceptions.PolarsError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is a damaged journal. {_mend(path)}") from None


def _is_json(line: bytes) -> bool:
    try:
        orjson.loads(line.strip() or b"0")
    except ValueError:
        return False
    return True


def _mend(path: StrPath) -> str:
    with open(path, "rb") as file:
        if bad := next((number for number, line in enumerate(file, 1) if not _is_json(line)), None):
            return f"Its line {bad} is not JSON; the lines before it can be imported on their own."
    return "Lines were changed or taken out; import it as it was written."
