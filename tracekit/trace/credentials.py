"""Applies the credentials rule to a trace's rows. Every trace is read, and so written, through here."""

from contextlib import suppress

import polars as pl

from tracekit.trace.nested import edit_field
from tracekit.wire.credentials import MAY_HOLD_CREDENTIALS, json_without_credentials

_JSON_COLUMNS = ("options", "tools", "reply")


def rows_without_credentials(rows: pl.DataFrame, found: set[str]) -> pl.DataFrame:
    """The names of the fields that were taken out are added to `found`."""
    if all(rows[name].null_count() == rows.height for name in _JSON_COLUMNS):
        return rows
    added = edit_field(rows["added"], "json", lambda messages, _: _cleaned(messages, found))
    return rows.with_columns(added, *(_cleaned(rows[name], found) for name in _JSON_COLUMNS))


def _cleaned(column: pl.Series, found: set[str]) -> pl.Series:
    changes = {}
    for json in column.filter(column.str.contains(MAY_HOLD_CREDENTIALS)).unique():
        with suppress(ValueError):  # what is not JSON is refused where it is used
            if (cleaned := json_without_credentials(json, found)) is not json:
                changes[json] = cleaned
    return column.replace(changes) if changes else column
