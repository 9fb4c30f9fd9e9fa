"""The requests that the server failed: how many, when, where, and whether it was shedding load."""

from dataclasses import dataclass

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.verdict.parts import Place, suspects
from tracekit.common.units import SECOND

MOST_FAILED = 0.01
# Among many small parts, some pass 1% by chance. So a part fails alone only with this share and this many.
_MOST_FAILED_IN_A_PART, _LEAST_FAILED_IN_A_PART = 0.1, 5
# A place is named if it holds this share of all failures.
_NEARLY_ALL = 0.9
# An outage is this many failures in a row, over this long. A full queue turns requests away for less.
_LEAST_OUTAGE, _LEAST_OUTAGE_S = 5, 2.0
_RATE_LIMITS, _UNAVAILABLE, _GATEWAY_GAVE_UP = (429, 529), 503, (502, 504)


@dataclass(frozen=True)
class Failures:
    count: int
    among: int  # the requests with an outcome, in `place` if there is one
    from_s: float
    to_s: float
    usual_kind: str
    place: Place | None
    outage: tuple[float, float] | None  # the longest stretch in which every request failed
    too_many: bool
    shed: bool  # most were turned away, or given up on, by a server that was full


def find_failures(measured: pl.DataFrame, timed: pl.DataFrame) -> Failures | None:
    """From the measured requests, and the timeline of the whole run. None if the server failed none."""
    rows = measured.filter(metrics.is_ok() | metrics.is_lost())
    count = rows.select(metrics.is_lost().sum()).item()
    if not count:
        return None
    too_many = count > MOST_FAILED * rows.height
    place = _place(rows, at_least=_NEARLY_ALL * count if too_many else 0)
    if place:
        rows, timed = rows.filter(place.holds), timed.filter(place.holds)
    lost = rows.filter(metrics.is_lost()).select(metrics.at_ns() / SECOND, "status", "error_kind")
    # Those that were skipped only followed from the others.
    kinds = (
        lost.group_by("status", kind=pl.coalesce("error_kind", "status"))
        .len()
        .sort("status", -pl.col("len").cast(pl.Int64), "kind")
    )
    failed = _with_outages(timed).filter("measured", metrics.is_lost())
    outages = failed.filter("in_outage").sort(pl.col("outage_to") - pl.col("outage_from"))
    times = lost["at_ns"].to_numpy()
    return Failures(
        count=lost.height,
        among=rows.height,
        from_s=float(times.min()),
        to_s=float(times.max()),
        usual_kind=kinds["kind"][0],
        place=place,
        outage=outages.select("outage_from", "outage_to").row(-1) if outages.height else None,
        too_many=too_many or place is not None,
        shed=lost.height < rows.height and failed.select(_is_shed().sum() > pl.len() / 2).item(),
    )


def _place(rows: pl.DataFrame, at_least: float) -> Place | None:
    """The parts that fail on their own, if others do not and they hold `at_least` so many failures."""
    lost = metrics.is_lost()
    is_failing = (lost.sum() >= _LEAST_FAILED_IN_A_PART) & (lost.mean() > _MOST_FAILED_IN_A_PART)
    for column, parts in suspects(rows, lost.sum() * is_failing):
        place = Place(column, tuple(parts))
        inside, others_are_well = rows.select(
            (lost & place.holds).sum(),
            well=lost.filter(~place.holds, pl.col(column).is_not_null()).mean() <= MOST_FAILED,
        ).row(0)
        if parts and others_are_well and inside >= at_least:
            return place
    return None


def _with_outages(timed: pl.DataFrame) -> pl.DataFrame:
    """For each failed request, the row of failures that it is in, and whether requests around it were overdue."""
    streak, is_late = metrics.is_lost().rle_id(), pl.when(metrics.is_ok()).then(pl.col("overdue") > 0)
    rows = timed.with_columns(
        outage_from=pl.col("start").min().over(streak),
        outage_to=pl.col("start").max().over(streak),
        in_a_row=pl.len().over(streak),
        was_full=is_late.forward_fill().fill_null(False),
    )
    is_long = pl.col("outage_to") - pl.col("outage_from") >= _LEAST_OUTAGE_S
    return rows.with_columns(in_outage=is_long & (pl.col("in_a_row") >= _LEAST_OUTAGE))


def _is_shed() -> pl.Expr:
    """A rate limit says so itself. Other codes also come from a server that is down, so they need signs of load."""
    status = pl.col("http_status").fill_null(0)
    gave_up = status.is_in([_UNAVAILABLE, *_GATEWAY_GAVE_UP]) | pl.col("error_kind").str.contains("timeout")
    turned_away = (status == _UNAVAILABLE) & ~pl.col("in_outage")
    return status.is_in(_RATE_LIMITS) | turned_away | (gave_up.fill_null(False) & pl.col("was_full"))
