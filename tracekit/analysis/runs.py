"""Opens a run for analysis: its requests gain the columns that only the chunk log can give."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import polars as pl

from tracekit.analysis.tpot import STREAM_COLUMNS, stream_columns
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.run.read import Run, open_run

_DEEPEST = 4  # folders, as in nightly/2027/01/02/run; a bound, so that naming / or a loop of links ends
_NEEDED = (
    *("id", "first_token_ns", "first_answer_ns", "last_token_ns", "end_ns", "output_chunks", "choices"),
    *("output_tokens", "reasoning_tokens", "hidden_tokens", "first_chunk_tokens", "longest_stall_ns"),
)


def find_runs(path: StrPath) -> list[Path]:
    """The run at `path`, or else all runs in that folder and below it."""
    folder = Path(path)
    if folder.is_file():
        raise InputError(f'{folder} is a file, not a run folder. "tracekit inspect" describes a trace.')
    return list(_runs_in(folder, _DEEPEST)) or [folder]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.exists(folder / "run.json"):
        yield folder
    elif depth:
        for inner in sorted(folder.glob("[!.]*/")):  # hidden folders hold what is half written or being replaced
            yield from _runs_in(inner, depth - 1)


def read_run(folder: StrPath) -> Run:
    if (inside := find_runs(folder)[0]) != Path(folder):
        raise InputError(f"{folder} is not a run, but a folder of runs. Name one, such as {inside}.")
    return with_stream_columns(open_run(folder))


def with_stream_columns(run: Run) -> Run:
    """The chunk log is read when the requests are first collected, and only then."""
    if "buffered" in run.requests.collect_schema():
        return run

    @cache
    def derived() -> pl.DataFrame:
        return stream_columns(run.requests.select(_NEEDED).collect(), run.chunks)

    columns = pl.defer(derived, schema={"id": pl.Int64, **STREAM_COLUMNS})
    return replace(run, requests=run.requests.join(columns, on="id", how="left", maintain_order="left"))
