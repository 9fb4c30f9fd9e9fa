"""Opens a run for analysis: its requests gain the columns that only the chunk log can give."""

from dataclasses import replace
from functools import cache

import polars as pl

from tracekit.analysis.tpot import STREAM_COLUMNS, stream_columns
from tracekit.common.outputs import StrPath
from tracekit.run.read import Run, open_run

_NEEDED = (
    *("id", "first_token_ns", "first_answer_ns", "last_token_ns", "end_ns", "output_chunks", "choices"),
    *("output_tokens", "reasoning_tokens", "hidden_tokens", "first_chunk_tokens", "longest_stall_ns"),
)


def read_run(folder: StrPath) -> Run:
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
