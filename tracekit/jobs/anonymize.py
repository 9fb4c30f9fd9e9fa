"""Removes all text from a trace, so that it can be shared."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.common.outputs import StrPath
from tracekit.common.terminal import notice
from tracekit.content.anonymous import HOLDS, without_text
from tracekit.content.describe.stats import totals_without_text
from tracekit.trace.read import Trace, TraceSource
from tracekit.trace.write import claim_trace, write_batches

_COMPARED = ("requests", "sessions", "input_tokens", "output_tokens", "ideal_hit_ratio")


def anonymize(trace: TraceSource, output: StrPath = "anonymous.parquet", *, force: bool = False) -> Path:
    """Write the trace with its timing, dependencies, roles, lengths and prefix sharing, and nothing else."""
    with claim_trace(output, force=force, inputs=[] if isinstance(trace, pl.DataFrame) else [trace]) as path:
        source = Trace(trace)
        write_batches(without_text(source), path, {"command": "anonymize"}, has_text=False)
    after: Mapping[str, Any] = totals_without_text(Trace(path))
    # The sharing in a trace with text is measured by making just these blocks of it, so that figure is the same.
    before = {**after, **_counts(source)}
    notice(f"Wrote {path}. It holds only {HOLDS}.\nSessions, groups and models are numbered, and the key is gone.\n")
    notice(f"{'':16}{'before':>16}{'after':>16}")
    for name in _COMPARED:
        notice(f"{name.replace('_', ' '):16}{_figure(before[name]):>16}{_figure(after[name]):>16}")
    return path


def _counts(trace: Trace) -> dict[str, int | None]:
    tokens = ("input_tokens", "output_tokens")
    sums = trace.columns(*tokens).select(pl.when(pl.count(name) > 0).then(pl.sum(name)) for name in tokens)
    return {"requests": len(trace), **sums.collect(engine="streaming").row(0, named=True)}


def _figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3f}" if isinstance(value, float) else f"{value:,}"
