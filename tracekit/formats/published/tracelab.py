"""TraceLab's agent sessions. Each round has its session's start, and the wait for a tool that follows it."""

import polars as pl

from tracekit.formats.ingest.timing import nominal_reply_ns
from tracekit.formats.tables.log import Layout, has_numeric_times


def _in_rounds(rows: pl.DataFrame) -> pl.DataFrame:
    def of_previous_round(values: pl.Expr) -> pl.Expr:
        return values.shift().over("session")

    wait = pl.col("think_ns").fill_null(0)
    round_ns = nominal_reply_ns(pl.col("output_tokens").cast(pl.Int64).fill_null(0)) + wait
    since_start = of_previous_round(round_ns.cum_sum()).fill_null(0)
    return rows.with_columns(
        arrival_ns=pl.first("arrival_ns").over("session") + since_start, think_ns=of_previous_round(wait)
    ).sort("arrival_ns", maintain_order=True)


LAYOUT = Layout(
    {
        "arrival": "arrival_time",
        "session": "session_id",
        "input_tokens": "prefix_len + input_len",
        "output_tokens": "output_len",
        "think": "tool_wait_after_ms",
    },
    time_unit="ms",
    fits=has_numeric_times,
    adjust=_in_rounds,
)
