"""One file being imported: its text, its JSON records, the user's options, and what there is to tell about it."""

import io
import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Annotated, Any, AnyStr, TypedDict

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.common.errors import InputError
from tracekit.common.jsonio import Json, dumps, loads
from tracekit.common.limits import MAX_BODY_BYTES, MAX_DECOMPRESSED_BYTES, MAX_TIME_NS, MAX_TOKENS
from tracekit.common.units import SECOND
from tracekit.content.messages import CountTokens, tokens_by_length
from tracekit.link.journal import Journal

Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME_NS / SECOND)]
Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Needed = Mapping[str, Any]
"""The only fields that a reader needs, each with its type: `Any`, or `msgspec.Raw` where its bytes will do as well."""

MAX_DOCUMENT_BYTES = 1 << 30  # a JSON document is held whole, unlike lines
_HEAD_BYTES = 4096
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".har"}
_SAMPLED_RECORDS = 1000
_SAMPLED_BYTES = 16 << 20
_PIECE_CHARS = 8 << 20
_BUFFER_BYTES = 256 << 10  # what stays in the CPU's cache is read twice as fast
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_NOT_UTF8 = 'is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
_BLANKS = re.compile(r"\s*")


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    rows: str | None = None
    time_unit: str | None = None
    time_format: str | None = None
    block_size: int | None = None
    think_ns: int = 0
    output_tokens: int = 0
    seed: int = 0
    count_tokens: CountTokens = tokens_by_length


class Source:
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        self.counts: Counter[str] = Counter()  # what was mended or left out, and how often
        self.notes: list[str] = []
        if not path.is_file():
            raise self.error(
                "is neither a file nor a folder. Save it as a file." if path.exists() else "does not exist."
            )
        with self._reading():
            with path.open("rb") as file:
                magic = file.read(4)
            self._codec = codec_of(magic)
            with self._stream() as stream:
                head = stream.read(_HEAD_BYTES)
        self.is_parquet = magic == b"PAR1"
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh", b"\xfd7zXZ", b"PAR1")) and not self.is_parquet:
            raise self.error("is a workbook or an archive. Save it as CSV, or unpack it.")
        self._encoding = json.detect_encoding(head)
        opening = head.decode(self._encoding, errors="replace").lstrip()
        if not opening and len(head) < _HEAD_BYTES:
            raise self.error("is empty.")
        self.is_json = bool(re.match(r"\{|\[\s*[{\[\]]", opening) or _JSON_SUFFIXES & set(path.suffixes))
        self.has_records = self.is_json or self.is_parquet
        if options.rows and not self.has_records:
            raise self.error("is neither JSON nor Parquet, so it has no nested list for --rows.")
        self.unit = "row"  # what the numbers that name places in this file count
        self.has_times = True
        self.zero_ns: int | None = None  # where time begins, if not at the first request
        self.may_stream = False  # its rows will be written as they are, so they need not be in memory
        self.journal: Journal | None = None  # where they then are

    def error(self, what: str, at: int | None = None) -> InputError:
        return InputError(f"{self.path} {what}" if at is None else f"{self.path}: {self.unit} {at} {what}")

    def count(self, what: str, number: float = 1) -> None:
        if number:
            self.counts[what] += int(number)

    def convert(self, value: Any, kind: Any, at: int) -> Any:
        """The value as a msgspec type, or an error that names the place and the field."""
        try:
            return msgspec.convert(value, kind, strict=False)
        except (ValueError, OverflowError) as error:
            raise self.error(f"does not fit its format: {error}.", at) from None

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        """What a library raises on a damaged file becomes an error that names the file."""
        try:
            yield
        except RecursionError:
            raise self.error("nests too deeply.") from None
        except MemoryError:
            raise self.error("does not fit in memory. Split it.") from None
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, OSError) as error:
            reason = str(error).partition("\n")[0][:200]
            raise self.error(f"cannot be read: {reason}.") from None

    def pieces(self) -> Iterator[str]:
        """The text, in pieces of whole lines."""
        size = 0
        with self._reading(), io.TextIOWrapper(self._stream(), self._encoding) as text:
            # The first piece is small, since it is also read to tell the format.
            while piece := text.read(_PIECE_CHARS if size else 1 << 16):
                piece += self._rest_of_line(text, size)
                size = self._within_limit(size + len(piece))
                yield piece

    def records(self, needed: Needed | None = None) -> Iterator[tuple[int, Json]]:
        """The file's objects, or with --rows the objects nested in them, each with its number."""
        if not (path := self.options.rows):
            yield from self._top_records(needed)
            return
        found = False
        for at, record in self._top_records():
            for item in _items_at(record, path.split(".")):
                found = True
                yield at, item
        if not found:
            raise self.error(f"has no list of objects at --rows {path}.")

    @cached_property
    def sample(self) -> list[Json]:
        """The first records, which tell the format and the columns."""
        sample, size = [], 0
        for _, record in islice(self.records(), _SAMPLED_RECORDS) if self.has_records else ():
            sample.append(record)
            if (size := size + len(dumps(record))) > _SAMPLED_BYTES:
                break
        return sample

    @cached_property
    def first(self) -> Json:
        """Empty where there is none."""
        return next((record for _, record in self.records()), {}) if self.has_records else {}

    def release(self) -> None:
        """Let go of all that was read, so that a folder's files are not all in memory at once."""
        for name in ("sample", "first", "_document"):
            self.__dict__.pop(name, None)

    def _top_records(self, needed: Needed | None = None) -> Iterator[tuple[int, Json]]:
        """The objects of JSON Lines, of a JSON document or of Parquet."""
        if self.is_parquet:
            with pq.ParquetFile(self.path) as file:
                yield from enumerate(
                    (row for batch in file.iter_batches(256) for row in pl.DataFrame(batch).to_dicts()), 1
                )
            return
        for at, record in self._line_values(needed) if self._document is None else enumerate(self._document, 1):
            if not isinstance(record, dict):
                raise self.error("is not a JSON object.", at)
            yield at, record

    @cached_property
    def _document(self) -> list[Any] | None:
        """None for JSON Lines. Otherwise the items of a list, or the values that stand one after another."""
        if _is_json_lines(filter(_holds_something, self._lines())):
            self.unit = "line"
            return None
        pieces: list[str] = []
        for piece in self.pieces():
            pieces.append(piece)
            if sum(map(len, pieces)) > MAX_DOCUMENT_BYTES:
                raise self.error(f"is a JSON document of over {MAX_DOCUMENT_BYTES >> 30} GB. Write it as JSON Lines.")
        self.unit = "record"
        text, values, end = "".join(pieces), [], 0
        pieces.clear()
        decoder = json.JSONDecoder(parse_constant=lambda _: None)
        try:
            while (blanks := _BLANKS.match(text, end)) and blanks.end() < len(text):
                value, end = decoder.raw_decode(text, blanks.end())
                values.append(value)
        except ValueError as error:
            raise self.error(f"is not valid JSON: {error}.") from None
        if len(values) == 1 and isinstance(values[0], dict) and isinstance(values[0].get("data"), list):
            values = [values[0]["data"]]  # as web APIs wrap a list
        return values[0] if len(values) == 1 and isinstance(values[0], list) else values

    def _line_values(self, needed: Needed | None) -> Iterator[tuple[int, Any]]:
        parse = _parser_of(needed) if needed else _parse
        for at, line in enumerate(self._lines(), 1):
            if _holds_something(line):
                try:
                    yield at, parse(line)
                except UnicodeError:
                    raise self.error(_NOT_UTF8) from None
                except ValueError as error:
                    reason = getattr(error, "msg", error)
                    raise self.error(f"is not valid JSON ({reason}). Mend or remove it.", at) from None

    def _lines(self) -> Iterator[bytes]:
        """As UTF-8, which a JSON parser takes twice as fast as text."""
        size = 0
        with self._reading():
            stream = pa.transcoding_input_stream(self._stream(), self._encoding, "utf-8")
            with io.BufferedReader(stream, _BUFFER_BYTES) as file:
                while line := self._rest_of_line(file, size):
                    size = self._within_limit(size + len(line))
                    yield line

    def _rest_of_line(self, file: IO[AnyStr], size_read: int) -> AnyStr:
        most = MAX_DOCUMENT_BYTES if self.is_json and not size_read else MAX_BODY_BYTES
        line = file.readline(most + 1)
        if len(line) > most:
            raise self.error(f"has a line of over {most >> 20} MB, which is past the limit.")
        return line

    def _within_limit(self, size_read: int) -> int:
        if self._codec and size_read > MAX_DECOMPRESSED_BYTES:
            raise self.error(f"unpacks to over {MAX_DECOMPRESSED_BYTES >> 30} GB. Split it.")
        return size_read

    def _stream(self) -> Any:
        return pa.input_stream(self.path, self._codec)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise self.error(_NOT_UTF8) from None
        except (OSError, pa.ArrowException) as error:
            raise self.error(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None


class JoinedSource(Source):
    """Files of one log, read as one: its rotated segments, or an agent's sessions and their sub-agents."""

    def __init__(self, parts: Sequence[Source]) -> None:
        super().__init__(parts[0].path, parts[0].options)
        self._parts = parts
        self._starts = [0]  # places are numbered on from file to file

    def records(self, needed: Needed | None = None) -> Iterator[tuple[int, Json]]:
        start = 0
        for number, part in enumerate(self._parts):
            if number == len(self._starts):
                self._starts.append(start)
            at = 0
            for at, record in part.records(needed):
                yield start + at, record
            part.release()
            start += at

    def error(self, what: str, at: int | None = None) -> InputError:
        if at is None:
            return super().error(what)
        number = bisect_left(self._starts, at) - 1
        return self._parts[number].error(what, at - self._starts[number])


def _holds_something(line: bytes) -> bool:
    return line.startswith(b"{") or not line.decode(errors="replace").isspace()


def _parse(line: bytes) -> Any:
    return loads(line, "strict")


def _parser_of(needed: Needed) -> Callable[[bytes], Any]:
    """Passing over a field is four times as fast as parsing it."""
    decode = msgspec.json.Decoder(TypedDict("Line", needed, total=False)).decode  # type: ignore[operator]

    def parse(line: bytes) -> Any:
        try:
            return decode(line)
        except (ValueError, RecursionError):  # it may still be JSON as it is really sent
            return _parse(line)

    return parse


def _items_at(record: Json, path: list[str]) -> Iterator[Json]:
    """The objects at the end of the path, through any lists on the way. `outer` leads to the one that held each."""
    inner = record.get(path[0])
    if isinstance(inner, str):
        with suppress(ValueError):
            inner = loads(inner)
    outer = {name: value for name, value in record.items() if name != path[0]}
    for item in inner if isinstance(inner, list) else [inner]:
        if isinstance(item, dict):
            nested = {"outer": outer, **item}
            yield from _items_at(nested, path[1:]) if path[1:] else [nested]


def codec_of(data: bytes) -> str | None:
    return next((codec for opening, codec in _CODECS.items() if data.startswith(opening)), None)


def _is_json_lines(lines: Iterator[bytes]) -> bool:
    """Whether an object fills the first line. A lone line with a list under `data` is a document all the same."""
    first = next(lines, b"").lstrip()
    try:
        record = first.startswith(b"{") and loads(first)
    except ValueError:
        return False
    return isinstance(record, dict) and ("data" not in record or any(lines))
