"""Slices, samples, merges and scales traces."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from tracekit.analysis.render.view import counted
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.common.terminal import notice
from tracekit.common.units import Factor, Time, format_time, parse_factor, parse_time
from tracekit.content.reshape import cuts
from tracekit.content.reshape.copies import lap_parts, scaled_parts
from tracekit.content.reshape.merging import merged_parts
from tracekit.trace.draft import Draft
from tracekit.trace.outline import filled
from tracekit.trace.read import Trace, TraceSource
from tracekit.trace.write import claim_trace, write_batches


def transform(
    traces: TraceSource | Sequence[TraceSource],
    output: StrPath = "transformed.parquet",
    *,
    start: Time | None = None,
    end: Time | None = None,
    lead_in: Time | None = None,
    group: str | Sequence[str] | None = None,
    model: str | Sequence[str] | None = None,
    max_context: int | None = None,
    sample: Factor | None = None,
    max_gap: Time | None = None,
    scale: Factor | None = None,
    laps: int | None = None,
    seed: int = 0,
    force: bool = False,
) -> Path:
    """Merge the traces, apply the other options in the order listed, and write the result.

    `start` and `end` are `--from` and `--to`.
    """
    options = {name: value for name, value in locals().items() if name not in ("traces", "output", "force")}
    given = {name: str(value) for name, value in options.items() if value is not None}
    sources = [traces] if isinstance(traces, str | PathLike | pl.DataFrame) else list(traces)
    if not sources:
        raise InputError("Name at least one trace.")
    window = _window(start, end, lead_in)
    gap_ns = None if max_gap is None else parse_time(max_gap, "--max-gap", zero_ok=True)
    fraction = None if sample is None else parse_factor(sample, "--sample")
    factor = None if scale is None else parse_factor(scale, "--scale")
    if fraction and fraction > 1:
        raise InputError(f"--sample: {sample!r} is more than all of it. Write it like 10% or 0.1; --scale adds copies.")
    for option, count in (("--max-context", max_context), ("--laps", laps)):
        if count is not None and not 1 <= count < 2**63:
            raise InputError(f"{option}: {count} is out of range. Give a count of 1 or more.")
    files = [source for source in sources if not isinstance(source, pl.DataFrame)]
    with claim_trace(output, force=force, inputs=files) as path:
        opened = [Trace(source) for source in sources]
        with closing(_merged(opened, window, path)) as draft:
            if window:
                draft.outline = cuts.window(draft.outline, *window)
            for column, wanted in (("group", group), ("model", model)):
                if wanted:
                    draft.outline = _only(draft.outline, column, [wanted] if isinstance(wanted, str) else list(wanted))
            if max_context:
                draft.outline = _within_context(draft.outline, max_context)
            if fraction:
                draft.outline = cuts.sample(draft.outline, fraction, seed, draft.fill)
            if gap_ns is not None:
                draft.outline = cuts.cap_gaps(draft.outline, gap_ns)
            if factor and factor < 1:
                draft.outline = cuts.sample(draft.outline, factor, seed, draft.fill)
            if factor and factor > 1:
                draft.replace(scaled_parts(draft.outline, factor, seed, draft.fill))
            if laps and laps > 1:
                draft.replace(lap_parts(draft.outline, laps, draft.fill))
            origin = {"command": "transform", "options": given, "sources": [trace.origin for trace in opened]}
            write_batches(draft.batches(), path, origin, has_text=any(trace.has_text().any() for trace in opened))
    _say_written(path, sum(map(len, opened)))
    return path


def _merged(traces: list[Trace], window: tuple[int, int | None, int] | None, output: Path) -> Draft:
    outlines = [_sessions_in(trace, window) for trace in traces]
    if window:
        _require_requests_in(outlines, *window[:2], traces)
    draft = Draft(traces[0], outlines[0], output)
    if len(traces) > 1:
        draft.replace(
            merged_parts(outlines, [partial(filled, trace) for trace in traces]),
            min(trace.batch_rows for trace in traces),
        )
    return draft


def _say_written(path: Path, given: int) -> None:
    totals = pl.len(), pl.n_unique("session"), (~pl.col("measured")).sum(), pl.max("arrival_ns")
    requests, sessions, warm, span_ns = pl.scan_parquet(path, glob=False).select(totals).collect().row(0)
    lead = f", {warm:,} of them a lead-in," if warm else ""
    size = f"{counted(requests, 'request')}{lead} in {counted(sessions, 'session')}"
    notice(f"Wrote {path}: {size} over {format_time(span_ns)}, from {counted(given, 'request')}.")


def _window(start: Time | None, end: Time | None, lead_in: Time | None) -> tuple[int, int | None, int] | None:
    if lead_in is not None and start is None:
        raise InputError("--lead-in is the time before --from. Give --from too.")
    if start is None and end is None:
        return None
    start_ns = parse_time(start or 0, "--from", zero_ok=True)
    end_ns = None if end is None else parse_time(end, "--to")
    if end_ns is not None and end_ns <= start_ns:
        raise InputError(f"--to: {end!r} is not after --from. Both count from the trace's start.")
    return start_ns, end_ns, parse_time(lead_in or 0, "--lead-in", zero_ok=True)


def _sessions_in(trace: Trace, window: tuple[int, int | None, int] | None) -> pl.DataFrame:
    """The outline of the sessions that reach into the window, so that a peak can be cut out of a trace of any size."""
    if window is None:
        return trace.outline(0, len(trace))
    start_ns, end_ns, lead_in_ns = window
    is_inside = pl.col("arrival_ns").is_between(start_ns - lead_in_ns, end_ns or trace.duration_ns)
    with trace.reading():
        inside = trace.columns("arrival_ns").select(is_inside).collect().to_series().to_numpy()
    is_held = np.isin(trace.families, trace.families[inside])
    starts = range(0, len(trace), trace.batch_rows)
    parts = [(start, is_held[start : start + trace.batch_rows]) for start in starts]
    needed = [(start, held) for start, held in parts if held.any()] or parts[:1]
    return pl.concat(trace.outline(start, start + len(held)).filter(held) for start, held in needed)


def _require_requests_in(outlines: list[pl.DataFrame], start_ns: int, end_ns: int | None, whole: list[Trace]) -> None:
    last_ns = max(trace.duration_ns for trace in whole)
    if not any(
        rows["arrival_ns"].is_between(start_ns, end_ns or last_ns + 1, closed="left").any() for rows in outlines
    ):
        first_ns = min(trace.columns("arrival_ns").head(1).collect().item() for trace in whole)
        span = f"{format_time(first_ns)} to {format_time(last_ns)}"
        raise InputError(f"No request arrives between --from and --to. The trace runs from {span}.")


def _only(rows: pl.DataFrame, column: str, wanted: list[str]) -> pl.DataFrame:
    present = rows[column].drop_nulls().unique().sort().to_list()
    if missing := [name for name in wanted if name not in present]:
        listed = ", ".join(map(repr, present[:10])) + (" and more" if len(present) > 10 else "")
        raise InputError(f"--{column}: no request has {missing[0]!r}. The {column}s are: {listed or 'none'}.")
    return cuts.keep(rows, pl.col(column).is_in(wanted))


def _within_context(rows: pl.DataFrame, limit: int) -> pl.DataFrame:
    context = rows["input_tokens"] + rows["output_tokens"].fill_null(0)
    fits = (context <= limit).fill_null(True)
    if not fits.any():
        raise InputError(
            f"--max-context: no request fits in {limit:,} tokens. The shortest has {context.drop_nulls().sort()[0]:,}."
        )
    unknown = f" {count:,} of unknown length were kept." if (count := context.null_count()) else ""
    notice(f"Left out {(~fits).sum():,} of {rows.height:,} requests, for more than {limit:,} tokens.{unknown}")
    return cuts.keep(rows, fits)
