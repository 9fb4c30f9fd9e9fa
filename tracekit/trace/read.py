"""Opens a trace. Only narrow columns are held in memory; rows are read in batches, so size is no obstacle."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.common.errors import InputError, require_utf8
from tracekit.common.limits import MAX_TIME_NS
from tracekit.common.outputs import StrPath
from tracekit.common.terminal import notice
from tracekit.trace.credentials import rows_without_credentials
from tracekit.trace.graph import Edges, Positions, first_alike, first_connected, on_a_cycle, positions_of
from tracekit.trace.history import IS_REPLAYED, added_column
from tracekit.trace.ids import Ints, key_of, mix
from tracekit.trace.schema import FORMAT_VERSION, METADATA_KEY
from tracekit.trace.validate import DTYPES, check_chains, check_content, check_messages, checked_columns
from tracekit.wire.apis import BATCH_APIS, DEFAULT_API

TraceSource = StrPath | pl.DataFrame

_BATCH_ROWS = 65_536
_BATCH_FILE_BYTES = 8 << 20
_UNREADABLE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, pa.ArrowException, OSError, msgspec.DecodeError)
_OUTLINE = (
    *("id", "arrival_ns", "interarrival_ns", "session", "parents", "think_ns", "measured"),
    *("group", "model", "input_tokens", "output_tokens"),
)
_NO_EDGES = Edges(np.empty(0, np.int32), np.empty(0, np.int32))


class _Metadata(msgspec.Struct):
    format_version: int = FORMAT_VERSION
    origin: dict[str, Any] = {}


def read_trace(source: TraceSource) -> pl.DataFrame:
    """A validated trace with every column filled in, in arrival order."""
    return Trace(source).frame()


class Trace:
    """A validated trace, from a file or a frame. Rows are in order of arrival, then of id."""

    def __init__(self, source: TraceSource, name: str | None = None) -> None:
        self._source = source
        self._credentials: set[str] = set()  # the names of the fields that have been taken out
        self.name = name or ("the trace" if isinstance(source, pl.DataFrame) else str(source))
        with self.reading():
            if isinstance(source, pl.DataFrame):
                self.origin: dict[str, Any] = {}
                rows, size = source.lazy(), int(source.estimated_size()) // 8
            else:
                self.origin = self._read_origin(Path(source))
                rows, size = pl.scan_parquet(Path(source), glob=False), Path(source).stat().st_size
            self._rows = self._in_order(checked_columns(rows, self.name))
            self._present = set(self._rows.collect_schema())
            self.batch_rows = min(max(len(self) * _BATCH_FILE_BYTES // max(size, 1), 256), _BATCH_ROWS)
            self._parents = self._edges("parents", "waits for")
            self._bases = self._edges("base", "continues")
            self._check_graph()

    def __len__(self) -> int:
        return len(self.ids)

    def columns(self, *names: str) -> pl.LazyFrame:
        """Some columns as they are stored: null where absent, with no defaults."""
        absent = [pl.lit(None, DTYPES[name]).alias(name) for name in names if name not in self._present]
        return self._rows.with_columns(absent).select(names)

    def frame(self) -> pl.DataFrame:
        return self.rows(0, len(self))

    def batches(self, *, generate: bool = True) -> Iterator[pl.DataFrame]:
        for start in range(0, len(self), self.batch_rows):
            yield self.rows(start, min(start + self.batch_rows, len(self)), generate=generate)

    def rows(self, start: int, stop: int, *, generate: bool = True) -> pl.DataFrame:
        """Some rows with every column. With `generate`, a row without messages is given them."""
        rows = self._slice(start, stop, *DTYPES).with_columns(
            pl.col("api").fill_null(DEFAULT_API.name), pl.col("tokens_source").fill_null("file")
        )
        check_content(rows, self.name)
        rows = self._without_credentials(rows)
        return self._with_generated(rows, start) if generate and rows["added"].has_nulls() else rows

    def outline(self, start: int, stop: int) -> pl.DataFrame:
        """Some rows, with only the columns by which rows are chosen and timed."""
        return self._slice(start, stop, *_OUTLINE)

    def check_prompts(self) -> None:
        """Check every row's messages and whole length, which is much quicker than reading the rows."""
        with self.reading():
            check_messages(self.columns(*DTYPES), self.name, to_render=True)
            if len(self._bases.children) and "added" in self._present:
                check_chains(self.columns(*DTYPES), self._sessions, self._generated_at, self.name)

    @cached_property
    def digest(self) -> str:
        if isinstance(self._source, pl.DataFrame):
            return hashlib.sha256(self._source.hash_rows().to_numpy().tobytes()).hexdigest()
        with open(self._source, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def families(self) -> Positions:
        """For each row, the first row of its session. Sessions that wait for one another count as one."""
        first = self._sessions
        children, parents = first[self._parents.children], first[self._parents.parents]
        crossing = children != parents
        return (
            first_connected(len(self), Edges(children[crossing], parents[crossing]))[first] if crossing.any() else first
        )

    @cached_property
    def session_requests(self) -> Positions:
        """For each row, how many rows of its session a replay sends."""
        with self.reading():
            is_replayed = _array(self.columns("status"), IS_REPLAYED)
        return np.bincount(self._sessions, is_replayed).astype(np.int32)[self._sessions]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Damage to the file shows only as the damaged column is read."""
        try:
            yield
        except FileNotFoundError:
            raise InputError(f'{self.name} does not exist. "tracekit record" or "import" makes a trace.') from None
        except _UNREADABLE as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f'{self.name} is not a whole Parquet trace ({reason}). Convert other formats with "tracekit import".'
            ) from None

    def _slice(self, start: int, stop: int, *names: str) -> pl.DataFrame:
        with self.reading():
            rows = self.columns(*names).slice(start, stop - start).collect()
            before = self.columns("arrival_ns").slice(start - 1, 1).collect().item() if start else 0
        if rows["session"].has_nulls():
            named = pl.Series(self.ids[self._first_connected[start:stop]]).cast(pl.String)
            rows = rows.with_columns(pl.col("session").fill_null(named))
        return rows.with_columns(
            pl.col("parents").fill_null([]).list.drop_nulls(),
            pl.col("measured").fill_null(True),
            interarrival_ns=pl.col("arrival_ns") - pl.col("arrival_ns").shift(fill_value=before),
        )

    def _without_credentials(self, rows: pl.DataFrame) -> pl.DataFrame:
        found: set[str] = set()
        rows = rows_without_credentials(rows, found)
        if new := sorted(found - self._credentials):
            notice(f"{self.name}: left out the credentials in {', '.join(new)}.")
            self._credentials |= found
        return rows

    def _read_origin(self, path: Path) -> dict[str, Any]:
        if path.is_dir():
            raise InputError(f'{self.name} is a folder, not a trace. Read a run with "tracekit report".')
        path.stat()
        require_utf8(path, f"The name {path}")
        stored = pq.read_metadata(path).metadata or {}
        metadata = msgspec.json.decode(stored.get(METADATA_KEY, b"{}"), type=_Metadata)
        if metadata.format_version > FORMAT_VERSION:
            raise InputError(
                f"{self.name} has format {metadata.format_version}, newer than {FORMAT_VERSION}. Upgrade tracekit."
            )
        return metadata.origin

    def _in_order(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        present = rows.collect_schema()
        if "id" not in present:
            rows = rows.with_row_index("id").cast({"id": pl.Int64})
        if "arrival_ns" not in present:
            gaps = pl.col("interarrival_ns").fill_null(0)
            if (rows.select(gaps.cast(pl.Float64).sum()).collect().item() or 0) > MAX_TIME_NS:
                raise InputError(f"{self.name}: interarrival_ns adds up to more than 10 years. Check its unit.")
            rows = rows.with_columns(arrival_ns=gaps.cum_sum()).collect().lazy()
        self.ids, arrival = _array(rows, pl.col("id")), _array(rows, pl.col("arrival_ns"))
        if not len(arrival):
            raise InputError(f"{self.name} has no requests.")
        self.duration_ns = int(arrival.max())
        rising = self.ids[1:] > self.ids[:-1]
        if not rising.all():
            repeats = pl.Series(self.ids).is_first_distinct().not_().arg_true()
            if len(repeats):
                raise InputError(f"{self.name}: row {repeats[0]} repeats id {self.ids[repeats[0]]}; ids must differ.")
        if not ((arrival[1:] > arrival[:-1]) | ((arrival[1:] == arrival[:-1]) & rising)).all():
            del arrival
            rows = rows.sort("arrival_ns", "id").collect().lazy()
            self.ids = _array(rows, pl.col("id"))
        return rows

    def _edges(self, column: str, verb: str) -> Edges:
        if column not in self._present:
            return _NO_EDGES
        named = self._rows.select(column).with_row_index("row")
        named = named.explode(column) if column == "parents" else named
        rows, wanted = (series.to_numpy() for series in named.drop_nulls().collect(engine="streaming"))
        edges = Edges(rows.astype(np.int32), positions_of(wanted, self.ids))
        if len(missing := np.flatnonzero(edges.parents < 0)):
            raise InputError(
                f"{self.name}: request {self.ids[rows[missing[0]]]} {verb} {wanted[missing[0]]}, which is not in the"
                ' file. Cut traces with "tracekit transform", which keeps conversations whole.'
            )
        return edges

    def _check_graph(self) -> None:
        if (looped := on_a_cycle(len(self), self._parents)) is not None:
            raise InputError(f"{self.name}: request {self.ids[looped]} waits for itself: its parents form a cycle.")
        rows, bases = self._bases
        if not len(rows):
            return
        has_text = self.has_text()
        for bad, why in (
            (bases >= rows, "does not come before it"),
            (self._sessions[rows] != self._sessions[bases], "is in another session"),
            (has_text[rows] != has_text[bases], "differs from it in having text"),
        ):
            if bad.any():
                row, base = self.ids[rows[bad.argmax()]], self.ids[bases[bad.argmax()]]
                raise InputError(f"{self.name}: request {row} has base {base}, which {why}.")

    def has_text(self) -> Any:
        """For each row."""
        return _array(self.columns("options"), pl.col("options").is_not_null())

    @cached_property
    def _first_connected(self) -> Positions:
        edges = Edges(*(np.concatenate(pair) for pair in zip(self._parents, self._bases, strict=True)))
        return first_connected(len(self), edges)

    @cached_property
    def _sessions(self) -> Positions:
        """For each row, the first row of its session."""
        session, stored = pl.col("session"), self.columns("session")
        if "session" not in self._present:
            return self._first_connected
        with self.reading():
            if stored.select(session.has_nulls()).collect(engine="streaming").item():
                session = session.fill_null(pl.Series(self.ids[self._first_connected]).cast(pl.String))
            return first_alike(_array(stored, session.hash()))

    @cached_property
    def _continuations(self) -> tuple[Positions, Ints, Ints]:
        """For each row, the first parent if it can hold that one's conversation, else -1; and all rows' lengths."""
        rows, parents = self._parents
        prompts, replies = (
            _array(self.columns(name), pl.col(name).fill_null(0).cast(pl.Int32))
            for name in ("input_tokens", "output_tokens")
        )
        holds = np.r_[True, rows[1:] != rows[:-1]][: len(rows)] & (parents < rows) & (prompts[parents] > 0)
        holds &= (prompts[rows] >= prompts[parents] + replies[parents]) & ~self.has_text()[parents]
        holds &= self._sessions[rows] == self._sessions[parents]
        generates = _array(self.columns("api"), ~pl.col("api").is_in(BATCH_APIS).fill_null(False))
        holds &= generates[rows] & generates[parents]
        continued = np.full(len(self), -1, np.int32)
        continued[rows[holds]] = parents[holds]
        return continued, prompts, replies

    @cached_property
    def _key(self) -> int:
        """Keeps this trace's generated prompts apart from another trace's."""
        sums = self.columns("arrival_ns", "input_tokens", "output_tokens").select((pl.all() % 1_000_003).sum())
        return key_of(repr((len(self), sums.collect(engine="streaming").row(0))))

    def _generated_at(self, place: int) -> tuple[int | None, list[int]]:
        continued, prompts, replies = self._continuations
        if (parent := continued[place]) < 0:
            return None, [int(prompts[place])]
        return int(self.ids[parent]), [int(replies[parent]), int(prompts[place] - prompts[parent] - replies[parent])]

    def _with_generated(self, rows: pl.DataFrame, start: int) -> pl.DataFrame:
        ids, tokens = rows["id"].to_numpy(), rows["input_tokens"].fill_null(0).to_numpy()
        base, reply_tokens, continues = np.zeros_like(ids), np.zeros_like(ids), np.zeros(len(ids), np.bool_)
        if len(self._parents.children):
            continued, prompts, replies = self._continuations
            parent = continued[start : start + len(ids)]
            continues, base, reply_tokens = parent >= 0, self.ids[parent], replies[parent].astype(np.int64)
            tokens = tokens - continues * (prompts[parent] + reply_tokens)
        # Each row has two slots, the parent's reply and its own message, of which the first may be unused.
        used = np.column_stack([continues, np.ones_like(continues)]).ravel()
        is_own = np.tile([0, 1], len(ids))[used]
        echoed = pl.Series(np.repeat(base, 2)[used])
        generated = added_column(
            messages_per_row=1 + continues,
            roles=["assistant", "user"],
            role_of_message=is_own,
            blocks_per_message=np.ones_like(is_own),
            block_ids=np.column_stack([mix(base, ~self._key), mix(ids, self._key)]).ravel()[used],
            block_tokens=np.column_stack([reply_tokens, tokens]).ravel()[used],
            reply_to=echoed.set(pl.Series(is_own == 1), None),
        )
        wanted = pl.col("added").is_null() & pl.col("options").is_null()
        return rows.with_columns(
            added=pl.when(wanted).then(generated).otherwise(pl.col("added").fill_null([])),
            base=pl.when(wanted).then(pl.when(pl.Series(continues)).then(pl.Series(base))).otherwise("base"),
            keep=pl.when(~wanted).then("keep"),
        )


def _array(rows: pl.LazyFrame, values: pl.Expr) -> Any:
    return rows.select(values).collect(engine="streaming").to_series().to_numpy()
