"""The sides of a comparison: a run, a folder of repeated runs, or a recorded trace. And which requests they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.explain.causes import why_slow
from tracekit.analysis.explain.figures import WhySlow
from tracekit.analysis.metric_table import Gpus
from tracekit.analysis.runs import read_run
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.run.read import Run
from tracekit.run.schema import CHUNKS, REQUESTS
from tracekit.trace.history import IS_REPLAYED
from tracekit.trace.read import Trace

WHOLE_ENDINGS = ("complete", "duration")

Paired = list[list[pl.DataFrame]]
"""By side and then by run: the same requests in the same order."""


@dataclass(frozen=True)
class Observed:
    """One run, or what a trace recorded in the form of one."""

    path: str
    requests: pl.DataFrame
    chunks: pl.LazyFrame = field(default_factory=lambda: pl.DataFrame(CHUNKS.empty_table()).lazy())
    digest: str = ""  # of the trace
    setup: dict[str, Any] = field(default_factory=dict)
    ended: str = "complete"
    scheduled: bool = True
    recorded: bool = False
    servers: int = 1
    source: Run | None = None

    @cached_property
    def measured(self) -> pl.DataFrame:
        return self.requests.filter("measured")


@dataclass(frozen=True)
class Side:
    path: str
    runs: list[Observed]
    left_out: list[str] = field(default_factory=list)  # repeats that were stopped midway
    hardware: Gpus = field(default_factory=Gpus)

    @cached_property
    def why_slow(self) -> list[WhySlow] | None:
        """Of each run. None for a recording, which has no chunks."""
        found = [why_slow(run.source, run.requests) for run in self.runs if run.source]
        return found if len(found) == len(self.runs) else None

    @property
    def simulated(self) -> bool:
        return any(run.source and run.source.info.target.simulated for run in self.runs)

    @property
    def predicted(self) -> bool:
        return any(run.source and run.source.info.prediction for run in self.runs)


def open_side(source: StrPath, hardware: Gpus) -> Side:
    path = Path(source)
    if path.is_file():
        return Side(str(path), [_recorded(path)], hardware=hardware)
    repeats = sorted(path.glob("run-*/run.json"), key=lambda info: (len(info.parent.name), info))
    runs = [_replayed(folder) for folder in [info.parent for info in repeats] or [path]]
    kept = [run for run in runs if run.ended not in ("interrupted", "cut_short")] or runs
    return Side(str(path), kept, sorted({run.path for run in runs} - {run.path for run in kept}), hardware)


def _replayed(folder: Path) -> Observed:
    run = read_run(folder)
    requests, target = run.requests.drop("error", "response_id").collect(), run.info.target
    server = "simulated" if target.simulated else target.server
    setup = {
        **{name: value for name, value in run.info.options.items() if name != "request_id_prefix"},
        "url": ", ".join(target.urls),
        "server": f"predicted by {run.info.prediction.twin}" if run.info.prediction else server,
        "context_tokens": target.context_tokens,
        **{name: ", ".join(requests[name].drop_nulls().unique().sort().head(5)) for name in ("model", "api")},
        "tracekit_version": run.info.tracekit_version,
    }
    return Observed(
        str(folder),
        requests,
        run.chunks,
        run.info.trace.digest,
        setup,
        run.info.ended,
        run.info.has_schedule,
        servers=len(target.urls),
        source=run,
    )


def _recorded(path: Path) -> Observed:
    trace, arrival = Trace(path), pl.col("arrival_ns")
    kept = ("id", "arrival_ns", "session", "group", "model", "input_tokens", "output_tokens", "cached_tokens")
    rows = trace.columns(*kept, "measured", "status", "ttft_ns", "duration_ns").collect()
    if not rows["ttft_ns"].count() and not rows["duration_ns"].count():
        raise InputError(
            f'{path} holds no recorded latencies. Give a run, or a trace from "tracekit record --upstream".'
        )
    rows = rows.filter(IS_REPLAYED).select(
        *kept,
        *(arrival.alias(name) for name in ("planned_ns", "due_ns", "released_ns", "sent_ns")),
        *((arrival + pl.col("duration_ns")).alias(name) for name in ("last_token_ns", "end_ns")),
        pl.col("measured").fill_null(True),
        pl.col("status").fill_null("ok"),
        first_token_ns=arrival + pl.col("ttft_ns"),
        first_chunk_tokens=pl.lit(1, pl.Int64),
    )
    requests = pl.concat([pl.DataFrame(REQUESTS.empty_table()), rows], how="diagonal_relaxed")
    return Observed(str(path), requests, digest=trace.digest, setup={"server": "recorded"}, recorded=True)


def pair(sides: Sequence[Side]) -> Paired:
    """For each run of each side, the requests that every run measured to their end, in the first run's order."""
    first, *others = runs = [run for side in sides for run in side.runs]
    for run in others:
        if run.digest != first.digest:
            raise InputError(f"{first.path} and {run.path} come from different traces. Replay one trace on each side.")
        if run.setup.get("scale", 1) != first.setup.get("scale", 1):
            raise InputError(
                f"{first.path} and {run.path} differ in --scale, so their requests do not pair. "
                'To set loads side by side, use "tracekit sweep --levels".'
            )
    known = pl.col("measured") & (metrics.is_ok() | metrics.is_lost())
    ids = first.requests.sort(metrics.at_ns(), "id").select("id")
    for run in runs:
        ids = ids.join(run.requests.filter(known), on="id", how="semi", maintain_order="left")
        if not ids.height:
            raise InputError(f"{run.path} has no finished, measured request in common with the other runs. Replay it.")
    return [[ids.join(run.requests, on="id", maintain_order="left") for run in side.runs] for side in sides]


def setup_differences(sides: Sequence[Side]) -> dict[str, list[str | None]]:
    """The settings that are not the same in every run, with each side's value. A recording has none to differ in."""
    runs = [run for side in sides for run in side.runs]
    differences = {}
    for name in dict.fromkeys(name for run in runs for name in run.setup):
        if len({str(run.setup.get(name)) for run in runs if not run.recorded or name in run.setup}) > 1:
            values = [[run.setup[name] for run in side.runs if run.setup.get(name) is not None] for side in sides]
            differences[name] = [", ".join(dict.fromkeys(map(str, own))) or None for own in values]
    return differences
