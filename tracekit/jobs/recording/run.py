"""Finishes the run of a recording: gives it the trace's ids, names, clock, turns and ideal cache hits."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath, claim, whole_folder
from tracekit.common.scratch import Scratch
from tracekit.content.blocks import BlockEncoder
from tracekit.content.cache import IdealCache
from tracekit.recorder.run_log import MOMENTS
from tracekit.run.read import open_run
from tracekit.run.schema import REQUESTS, RunInfo
from tracekit.run.write import is_run
from tracekit.trace.read import Trace

_REMEMBERED_BYTES = 64 << 20
_ROWS_AT_A_TIME = 1024


@contextmanager
def claim_run(
    run: StrPath | None, trace: Path, replica_header: str | None, *, force: bool, inputs: list[Path] | None = None
) -> Iterator[Path | None]:
    if run is None:
        if replica_header:
            raise InputError("--replica-header fills a column of the run. Add --run FOLDER.")
        yield None
        return
    if trace.resolve().is_relative_to(Path(run).resolve()):
        raise InputError(f"--run: the trace {trace} cannot be in the run's folder. Name another folder.")
    with claim(run, force=force, ours=is_run, inputs=inputs or (), option="--run") as folder:
        yield folder


def finish_run(
    folder: Path, trace_path: Path, *, lost: int, whole_from_ns: int = 0, left_calls_out: bool = False
) -> str:
    """Replaces the run that `RunLog` wrote, unless a full disk cut that short. Returns what to tell the user.

    `whole_from_ns` is on that run's clock. With `left_calls_out`, traffic went on unrecorded after its last request.
    """
    cut_short = f"{folder} could not be written whole."
    if not is_run(folder):
        return cut_short
    run, trace = open_run(folder), Trace(trace_path)
    logged = run.requests.collect().sort("sent_ns", "id")
    in_trace = logged.filter(pl.col("arrival_ns").is_not_null())
    if run.info.recording is None or run.info.ended != "cut_short" or in_trace.height != len(trace):
        return cut_short
    zero_ns = in_trace["sent_ns"][0]
    # A call that only the run has may be the first of all, and no time may be negative.
    start_ns = logged["sent_ns"][0]
    requests = _with_trace_columns(logged, in_trace, trace)
    new_id = pl.col("id").replace_strict(requests["logged_id"], requests["id"], default=None, return_dtype=pl.Int64)
    tables = {
        "requests": requests.lazy().with_columns(arrival_ns=pl.col("sent_ns") - zero_ns).select(REQUESTS.names),
        "chunks": run.chunks.with_columns(new_id),
        "server": run.server,
    }

    info = run.info
    _describe(info, trace, requests)
    info.start_unix_ns += start_ns if info.start_unix_ns else 0
    run.info.recording.lost = lost
    run.info.recording.whole_from_ns = max(whole_from_ns - start_ns, 0)
    run.info.recording.whole_to_ns = logged["sent_ns"][-1] - start_ns if left_calls_out else None
    with whole_folder(folder) as finished:
        for table, rows in tables.items():
            (finished / table).mkdir()
            shifted = rows.with_columns(pl.col(name) - start_ns for name in MOMENTS.get(table, ()))
            shifted.sink_parquet(finished / table / "part-00000000.parquet")
        (finished / "run.json").write_bytes(msgspec.json.format(msgspec.json.encode(info)))
    return f"Wrote the run {folder}, with every chunk's time."


def _describe(info: RunInfo, trace: Trace, requests: pl.DataFrame) -> None:
    info.ended = "complete"
    info.target.urls = requests["url"].unique(maintain_order=True).to_list()
    info.trace.name = Path(trace.name).name
    info.trace.digest, info.trace.origin = trace.digest, trace.origin
    info.trace.requests, info.trace.duration_ns = len(trace), trace.duration_ns


def _with_trace_columns(logged: pl.DataFrame, in_trace: pl.DataFrame, trace: Trace) -> pl.DataFrame:
    """The trace and the run are both in order of arrival, so their rows pair up by place."""
    traced = pl.concat(_trace_columns(trace))
    paired = in_trace.with_columns(*traced, logged_id=in_trace["id"])
    only_in_run = logged.filter(pl.col("arrival_ns").is_null())

    def renamed(column: str) -> pl.Expr:
        names = pl.DataFrame({"old": in_trace[column], "new": paired[column]}).drop_nulls().unique("old", keep="first")
        return pl.col(column).replace_strict(names["old"], names["new"], default=None, return_dtype=pl.String)

    new_id = pl.int_range(pl.len()) + traced.select(pl.max("id")).item() + 1
    only_in_run = only_in_run.with_columns(
        renamed("model"),
        renamed("group"),
        renamed("session").fill_null(pl.format("unfinished-{}", new_id)),
        id=new_id,
        logged_id="id",
    )
    return pl.concat([paired, only_in_run], how="diagonal_relaxed").sort("sent_ns", maintain_order=True)


def _trace_columns(trace: Trace) -> Iterator[pl.DataFrame]:
    # The callers sent back the server's own replies, as a replay with live history does.
    cache, turns = IdealCache(holds_replies=True), dict[int, int]()
    with closing(Scratch(_REMEMBERED_BYTES)) as scratch:
        encoder = BlockEncoder(secrets.token_bytes(32), scratch)
        for rows in (rows for batch in trace.batches() for rows in batch.iter_slices(_ROWS_AT_A_TIME)):
            for request, parents in rows.select("id", "parents").iter_rows():
                turns[request] = 1 + max((turns.get(parent, 0) for parent in parents), default=0)
            yield rows.select(
                "id",
                "session",
                "group",
                "model",
                turn=pl.Series([turns[request] for request in rows["id"]]),
                asked_input_tokens="input_tokens",
                recorded_output_tokens="output_tokens",
                recorded_cached_tokens="cached_tokens",
                ideal_cached_tokens=cache.hit_tokens(encoder.convert(rows)),
            )
