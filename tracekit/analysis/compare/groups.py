"""Which requests of each run belong to each group of --by."""

from collections.abc import Sequence

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.compare.sides import Observed, Paired, Side
from tracekit.analysis.groups import split
from tracekit.analysis.steps.find import with_replicas

_MOST_GROUPS = 30


def paired_groups(sides: Sequence[Side], paired: Paired, by: str) -> dict[str, Paired]:
    """The first replay decides each request's group, so that a group is the same requests on every side."""
    if by == "replica":
        return _replicas(sides, paired)
    replays = [frames[0] for side, frames in zip(sides, paired, strict=True) if not side.runs[0].recorded]
    groups = split((replays or paired[0])[0].with_row_index("row"), by)
    largest = set(sorted(groups, key=lambda label: -groups[label].height)[:_MOST_GROUPS])
    places = {label: rows["row"].sort() for label, rows in groups.items() if label in largest}
    return {label: [[frame[rows] for frame in frames] for frames in paired] for label, rows in places.items()}


def _replicas(sides: Sequence[Side], paired: Paired) -> dict[str, Paired]:
    """A request meets another replica in each run, so each run is split by its own.

    Replicas are matched by name where every run has the same names, and otherwise by rank, the slowest first.
    """
    runs = [run for side in sides for run in side.runs]
    names = {frozenset(run.requests[_naming_column(run)].drop_nulls()) for run in runs}
    by_name = len(names) == 1 and len(next(iter(names))) > 1
    labelled = [
        [_labelled(run, rows, by_name) for run, rows in zip(side.runs, frames, strict=True)]
        for side, frames in zip(sides, paired, strict=True)
    ]
    labels = list(dict.fromkeys(label for frames in labelled for run in frames for label in run))[:_MOST_GROUPS]
    empty = paired[0][0].clear()
    return {label: [[run.get(label, empty) for run in frames] for frames in labelled] for label in labels}


def _naming_column(run: Observed) -> str:
    return "replica" if run.requests["replica"].count() else "url"


def _labelled(run: Observed, rows: pl.DataFrame, by_name: bool) -> dict[str, pl.DataFrame]:
    if by_name:
        return split(rows.with_columns(replica=_naming_column(run)), "replica")
    replicas = (with_replicas(run.source, rows) if run.source else rows).drop_nulls("replica").partition_by("replica")
    replicas.sort(key=lambda own: -(own.select(metrics.e2e_ms().median()).item() or 0))
    return {"1 (slowest)" if rank == 1 else str(rank): own for rank, own in enumerate(replicas, 1)}
