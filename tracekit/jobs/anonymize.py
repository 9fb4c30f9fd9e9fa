"""Removes all text from a trace, so that it can be shared."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.common.outputs import StrPath
from tracekit.common.terminal import notice
from tracekit.content.anonymous import HOLDS, without_text
from tracekit.content.stats import describe
from tracekit.trace.read import Trace, TraceSource
from tracekit.trace.write import claim_trace, write_trace

_COMPARED = ("requests", "sessions", "input_tokens", "output_tokens", "ideal_hit_ratio")


def anonymize(trace: TraceSource, output: StrPath = "anonymous.parquet", *, force: bool = False) -> Path:
    """Write the trace with its timing, dependencies, roles, lengths and prefix sharing, and nothing else."""
    with claim_trace(output, force=force, inputs=[] if isinstance(trace, pl.DataFrame) else [trace]) as path:
        source = Trace(trace)
        write_trace(without_text(source), path, {"command": "anonymize"})
    before: Mapping[str, Any] = describe(source).figures
    after: Mapping[str, Any] = describe(Trace(path)).figures
    notice(f"Wrote {path}. It holds only {HOLDS}.\nSessions, groups and models are numbered, and the key is gone.\n")
    notice(f"{'':16}{'before':>16}{'after':>16}")
    for name in _COMPARED:
        notice(f"{name.replace('_', ' '):16}{_figure(before[name]):>16}{_figure(after[name]):>16}")
    return path


def _figure(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3f}" if isinstance(value, float) else f"{value:,}"
