"""BurstGPT, with or without sessions."""

import polars as pl

from tracekit.formats.tables.log import Layout, has_numeric_times


def _with_status(rows: pl.DataFrame) -> pl.DataFrame:
    """A failure is a row with no reply. Some have no prompt either, and so nothing to replay."""
    status = pl.when(pl.col("output_tokens") > 0).then(pl.lit("ok"))
    status_of_failure = pl.when(pl.col("input_tokens") == 0).then(pl.lit("rejected")).otherwise(pl.lit("failed"))
    return rows.with_columns(status=status.when(pl.col("output_tokens") == 0).then(status_of_failure))


LAYOUT = Layout(
    {"arrival": "Timestamp", "input_tokens": "Request tokens", "output_tokens": "Response tokens"},
    {"model": "Model", "group": "Log Type", "session": "Session ID", "duration": "Elapsed time"},
    time_unit="s",
    fits=has_numeric_times,
    adjust=_with_status,
)
