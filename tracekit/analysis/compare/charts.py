"""A comparison's charts, with the sides overlaid."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.compare.comparison import LABELS
from tracekit.analysis.compare.sides import Paired, Side
from tracekit.analysis.metric_table import HEADLINES
from tracekit.analysis.render.charts import all_of, log_axis
from tracekit.analysis.render.page import Chart, figure, series
from tracekit.common.units import SECOND

_WINDOWS = 40


def compare_charts(sides: Sequence[Side], paired: Paired) -> Iterator[Chart]:
    names = [f"{label}: {side.path}" for label, side in zip(LABELS, sides, strict=False)]
    at_ns = paired[0][0].select(metrics.at_ns()).to_series()
    shares = np.r_[np.arange(0, 0.99, 0.005), np.linspace(0.99, 1, 11)]
    window = pl.int_range(pl.len()) * _WINDOWS // pl.len()
    for latency in HEADLINES:
        spread, course = [], []
        for name, frames in zip(names, paired, strict=True):
            seen = pl.concat(rows.select(at_ns, window=window, ms=latency.user_ms) for rows in frames)
            if (seen := seen.drop_nulls()).height:
                spread.append(series(name, np.quantile(seen["ms"], shares, method="nearest"), shares * 100))
                medians = seen.group_by("window").agg(pl.col("ms").median(), at=pl.col("at_ns").mean()).sort("at")
                course.append(series(name, medians["at"] / SECOND, medians["ms"]))
        if spread:
            title, caption = latency.title, "A line that stops under 100% is missing its failed requests."
            yield Chart(
                title,
                figure(spread, "ms", "% of requests within", xaxis=log_axis(all_of(spread, "x"))),
                caption,
            )
            over_time = figure(course, "time in A (s)", "ms", yaxis={"rangemode": "tozero"})
            yield Chart(
                f"{title} through the run",
                over_time,
                "The median of the same requests on each side. A line breaks where most of them failed.",
            )
    failed = []
    for name, frames in zip(names, paired, strict=True):
        outcomes = pl.concat(rows.select(at_ns, window=window, lost=metrics.is_lost()) for rows in frames)
        lost = outcomes.group_by("window").agg(pl.col("lost").mean(), at=pl.col("at_ns").mean()).sort("at")
        failed.append(series(name, lost["at"] / SECOND, lost["lost"] * 100))
    if any(line["y"].sum() for line in failed):
        yield Chart("Failures through the run", figure(failed, "time in A (s)", "% of requests"), "")
