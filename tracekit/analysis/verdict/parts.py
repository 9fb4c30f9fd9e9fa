"""The parts of a run that are judged apart, since a sick part can hide in a healthy whole."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

# From the narrowest place to look for a fault to the widest.
_COLUMNS = {"replica": "replica", "url": "server", "model": "model", "group": "group"}
_MOST_JUDGED = 50  # of each kind, the worst first, so that a group for each user does not slow the report
_MOST_NAMED = 3


@dataclass(frozen=True)
class Place:
    """Some of a run's replicas, servers, models or groups."""

    column: str
    names: tuple[str, ...]

    @property
    def holds(self) -> pl.Expr:
        return pl.col(self.column).is_in(self.names).fill_null(False)

    def __str__(self) -> str:
        more = len(self.names) - _MOST_NAMED
        listed = ", ".join(self.names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
        return f"{_COLUMNS[self.column]}{'s' if len(self.names) > 1 else ''} {listed}"


def owns_a_queue(column: str) -> bool:
    """A group shares its server's queue, and may have come all in one burst that drained."""
    return column != "group"


def suspects(rows: pl.DataFrame, harm: pl.Expr) -> Iterator[tuple[str, dict[str, pl.DataFrame]]]:
    """For each column that splits the run, the rows of those parts whose `harm`, an aggregate, is above 0."""
    for column in _COLUMNS:
        if rows[column].n_unique() < 2:
            continue
        harms = rows.drop_nulls(column).group_by(column).agg(harm=harm).filter(pl.col("harm") > 0)
        names = harms.sort("harm", column, descending=[True, False])[column].head(_MOST_JUDGED)
        parts = rows.filter(pl.col(column).is_in(names.implode())).partition_by(column, as_dict=True)
        yield column, {name: parts[(name,)] for name in names}
