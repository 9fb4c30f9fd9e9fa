"""Turns other tools' traces and logs into one trace."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from tracekit.analysis.render.view import counted
from tracekit.common.errors import InputError
from tracekit.common.jsonio import storable
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.outputs import StrPath
from tracekit.common.units import NS_PER_UNIT, SECOND, Time, format_time, parse_time
from tracekit.content.anonymous import HOLDS, without_text
from tracekit.content.reshape.merging import merge
from tracekit.formats.ingest import timing
from tracekit.formats.ingest.source import Options, Source
from tracekit.formats.readers import READERS, open_sources
from tracekit.formats.tables.fields import USUAL_NAMES
from tracekit.jobs.recording.listen import capture_files, import_captures
from tracekit.jobs.recording.run import claim_run
from tracekit.link.seal import seal
from tracekit.replayer.setup.corpus import load_tokenizer
from tracekit.trace.read import Trace, read_trace
from tracekit.trace.schema import NOT_REPLAYED
from tracekit.trace.write import claim_trace, write_batches, write_trace

DEFAULT_RATE = 1.0


@dataclass(frozen=True)
class Imported:
    """What `import_trace` wrote. It can stand wherever a trace's path is wanted."""

    path: Path
    formats: list[str]
    requests: int
    sessions: int
    duration_s: float
    input_tokens: int
    output_tokens: int | None
    counts: dict[str, int]  # rows that were mended, left out or are worth knowing of, by kind
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        rate = f"{self.requests / self.duration_s:,.4g} requests/s" if self.duration_s else "no rate"
        output = "unknown" if self.output_tokens is None else f"{self.output_tokens:,}"
        size = f"{counted(self.requests, 'request')} in {counted(self.sessions, 'session')}"
        lines = [
            f"Wrote {self.path} from {', '.join(self.formats)}: {size}",
            f"span {format_time(self.duration_s * SECOND)}, {rate}",
            f"{self.input_tokens:,} input and {output} output tokens",
            *(f"{what}: {number:,}" for what, number in self.counts.items()),
            *self.notes,
        ]
        return "\n  ".join(lines)


def import_trace(
    files: StrPath | Sequence[StrPath],
    output: StrPath = "trace.parquet",
    *,
    format: str | None = None,
    column: Mapping[str, str] | Sequence[str] = (),
    where: str | None = None,
    rows: str | None = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    block_size: int | None = None,
    spread: bool = False,
    rate: float | None = None,
    think_time: Time = "5s",
    output_tokens: int = 256,
    tokenizer: StrPath | None = None,
    no_text: bool = False,
    run: StrPath | None = None,
    replica_header: str | None = None,
    seed: int = 0,
    force: bool = False,
) -> Imported:
    """Read the files or folders, each file in the format that its content shows, and merge them by time.

    `column` names a log's columns, as `{"arrival": "ts"}` or `["arrival=ts"]`; `where` picks its rows, and `rows` a
    nested list. `rate`, `think_time` and `output_tokens` supply what a file of conversations does not say. `tokenizer`
    counts text that came without counts, which is otherwise taken as four bytes a token. `run` names a folder that
    gets the traffic of a packet capture as a run too.
    """
    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    for valid, message in (
        (paths, "Name at least one file to import."),
        (format in (None, "pcap", *READERS), f"--format: {format!r} is not one of pcap, {', '.join(READERS)}."),
        (time_unit is None or time_unit in NS_PER_UNIT, f"--time-unit must be one of {', '.join(NS_PER_UNIT)}."),
        (block_size is None or 1 <= block_size <= MAX_TOKENS, f"--block-size must be from 1 to {MAX_TOKENS:,}."),
        (1 <= output_tokens <= 1_000_000, "--output-tokens must be from 1 to 1,000,000."),
        (rate is None or 1e-6 <= rate <= 1e9, "--rate must be from 0.000001 to 1e9 requests a second."),
        (seed >= 0, "--seed must be 0 or more."),
    ):
        if not valid:
            raise InputError(message)
    if captures := capture_files(paths, named=format == "pcap"):
        if column or where or rows or spread or rate or tokenizer or format not in (None, "pcap"):
            raise InputError(
                f"{captures[0]} is a packet capture, which takes only --run, --replica-header and --no-text."
            )
        with (
            claim_trace(output, force=force, inputs=paths) as path,
            claim_run(run, path, replica_header, force=force, inputs=paths) as folder,
        ):
            read = import_captures(captures, path, run=folder, replica_header=replica_header, no_text=no_text)
        return _summary(read.rows, path, ["pcap"], read.counts, read.notes)
    if run is not None or replica_header:
        raise InputError("--run and --replica-header need a pcap or pcapng file: no log has the time of each chunk.")
    think_ns = parse_time(think_time, "--think-time", zero_ok=True)
    options = Options(
        _named_columns(column), where, rows, time_unit, time_format, block_size, think_ns, output_tokens, seed
    )
    if tokenizer is not None:
        loaded = load_tokenizer(tokenizer)
        count = lru_cache(4096)(lambda text: len(loaded.encode(storable(text), add_special_tokens=False).ids))
        options = replace(options, count_tokens=count)
    rng = np.random.default_rng(seed)
    with claim_trace(output, force=force, inputs=paths) as path:
        sources, passed_over = open_sources(paths, options, format)
        first = sources[0][0]
        first.may_stream = len(sources) == 1 and not (spread or rate or no_text)
        files_read = [_read(source, name, rng if spread else None) for source, name in sources]
        names = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and the other files"
        frames = timing.from_zero([file.rows for file in files_read], [file.zero_ns for file in files_read], names)
        formats, notes = [file.format for file in files_read], [note for file in files_read for note in file.notes]
        notes += passed_over
        counts = sum((file.counts for file in files_read), Counter[str]())
        untimed = [source.path for source, _ in sources if not source.has_times]
        journal = first.journal
        del files_read, sources, first
        if untimed and rate is None:
            if len(untimed) < len(frames):
                raise InputError(f"{untimed[0]} has no times, and other files do. Import it on its own.")
            rate = DEFAULT_RATE
            notes.append(f"the source has no times: sessions start at --rate {rate:g}")
        origin: dict[str, object] = {"command": "import", "formats": formats}
        if no_text:
            notes.append(f"it holds only {HOLDS}")
        else:
            origin["files"] = [storable(file.name) for file in paths]
        try:
            trace = _merged(frames, rate, rng)
            if journal:
                with closing(journal):
                    trace = seal(journal, path, origin, has_text=True)
            elif no_text:
                write_batches(without_text(Trace(trace)), path, origin, has_text=False)
            else:
                write_trace(trace, path, origin)
        except InputError as error:
            raise InputError(f"{names} cannot be made a trace. In {error}") from None
    return _summary(trace, path, formats, counts, notes)


def _named_columns(column: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    pairs = [f"{field}={name}" for field, name in column.items()] if isinstance(column, Mapping) else column
    named = {}
    for pair in [pairs] if isinstance(pairs, str) else pairs:
        field, equals, name = map(str.strip, pair.partition("="))
        field = {"input": "input_tokens", "output": "output_tokens"}.get(field, field.removesuffix("_ns"))
        if not equals or field not in USUAL_NAMES or (field == "arrival" and not name):
            raise InputError(f"--column: write {pair!r} as FIELD=NAME, with a field among {', '.join(USUAL_NAMES)}.")
        named[field] = name
    return named


class _File(NamedTuple):
    format: str
    rows: pl.DataFrame
    zero_ns: int
    counts: Counter[str]
    notes: list[str]


def _read(source: Source, format: str, spreading: np.random.Generator | None) -> _File:
    with source.explaining_faults():
        rows = READERS[format].read(source)
    if source.has_times and (tick_ns := timing.coarse_tick_ns(rows)):
        rows = timing.spread_ticks(rows, tick_ns, spreading) if spreading else rows
        effect = "requests were spread over each" if spreading else "requests replay in bursts unless you --spread"
        source.notes.append(f"timestamps move in ticks of {format_time(tick_ns)}: {effect}")
    zero_ns = rows["arrival_ns"][0] if source.zero_ns is None else source.zero_ns
    return _File(format, rows, zero_ns, source.counts, source.notes)


def _merged(frames: list[pl.DataFrame], rate: float | None, rng: np.random.Generator) -> pl.DataFrame:
    if rate is None and len(frames) == 1:
        return frames[0]
    if rate is None and not any("id" in rows.columns for rows in frames):
        # Lengths alone have no ids to keep apart, and can be too many to spell out.
        return pl.concat(frames, how="diagonal_relaxed").sort("arrival_ns", maintain_order=True)
    rows = merge([read_trace(rows) for rows in frames])
    return rows if rate is None else timing.at_rate(rows, rate, rng)


def _summary(rows: pl.DataFrame, path: Path, formats: list[str], counts: Counter[str], notes: list[str]) -> Imported:
    def total(values: pl.Expr) -> int:
        found = all(name in rows.columns for name in values.meta.root_names())
        return int(rows.lazy().select(values.cast(pl.Int64).sum()).collect(engine="streaming").item()) if found else 0

    status, session = pl.col("status"), pl.col("session")
    with_output = total(pl.col("output_tokens").is_not_null())
    counts += {
        "failed or cancelled requests, kept and replayed": total(status.is_in(["failed", "cancelled"])),
        "rejected or retried requests, kept and not replayed": total(status.is_in(NOT_REPLAYED)),
        "requests whose token counts are estimates": total(pl.col("tokens_source") == "estimate"),
        "requests with no output length": rows.height - with_output,
    }
    return Imported(
        path,
        formats=list(dict.fromkeys(formats)),
        requests=rows.height,
        sessions=rows.height - total(session.is_not_null() & ~session.is_first_distinct()),
        duration_s=rows.select(pl.max("arrival_ns")).item() / SECOND,
        input_tokens=total(pl.col("input_tokens")),
        output_tokens=total(pl.col("output_tokens")) if with_output else None,
        counts=dict(counts),
        notes=list(dict.fromkeys(notes)),
    )
