"""A trace's figures as charts."""

import math

import numpy as np
import polars as pl

from tracekit.analysis.inspect.view import short_count, size_in_bytes
from tracekit.analysis.render.page import COLORS, Chart, figure, series
from tracekit.analysis.render.view import number
from tracekit.common.units import MS, NS_PER_UNIT, SECOND, format_time
from tracekit.content.describe.figures import TraceFigures
from tracekit.content.hits import IS_BATCH

_MOST_TICKS = 5  # that fit on a phone


def workload_charts(figures: TraceFigures, requests: pl.DataFrame) -> list[Chart]:
    turns = requests["session"].value_counts()["count"]
    generating = requests.filter(~IS_BATCH)
    charts = [
        _rate_chart(figures, requests),
        _histogram("Input length", generating["input_tokens"], "tokens in the whole prompt", "requests"),
        _histogram("Output length", generating["output_tokens"], "tokens", "requests"),
        _histogram("Session length", turns, "requests in a session", "sessions"),
        _histogram("Think time", requests["think_ns"] / SECOND, "seconds", "requests"),
        _histogram("Time between arrivals", requests["arrival_ns"].diff() / MS, "milliseconds", "requests"),
        _cache_chart(figures),
    ]
    return [chart for chart in charts if chart]


def _rate_chart(figures: TraceFigures, requests: pl.DataFrame) -> Chart:
    window_s, rates = figures["rate_over_time"]["window_s"], figures["rate_over_time"]["requests_per_s"]
    unit = next(unit for unit in ("d", "h", "m", "s") if NS_PER_UNIT[unit] <= window_s * SECOND * 12)
    width = window_s * SECOND / NS_PER_UNIT[unit]
    window = (requests["arrival_ns"] // (window_s * SECOND)).clip(0, len(rates) - 1)
    weight = np.divide(rates, np.bincount(window).clip(min=1))  # one request's part of its window's rate
    largest = [row["name"] for row in figures["groups"][: len(COLORS) - 1] if row["name"] is not None]
    named = {name: requests["group"].eq_missing(name) for name in largest}
    rest = ~requests["group"].is_in(largest).fill_null(False)
    bars = [
        series(name, np.arange(len(rates)) * width, np.bincount(window.filter(chosen), minlength=len(rates)) * weight)
        | {"type": "bar", "offset": 0, "width": width}
        for name, chosen in [*named.items(), ("others" if named else "all", rest)]
        if chosen.any()
    ]
    x_title = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds"}[unit]
    plot = figure(bars, x_title, "requests/s", barmode="stack")
    return Chart("Rate over time", plot, f"Arrivals in windows of {format_time(window_s * SECOND)}.", wide=True)


def _histogram(title: str, given: pl.Series, x_title: str, y_title: str) -> Chart | None:
    if not len(values := given.drop_nulls().cast(pl.Float64).to_numpy()):
        return None
    # A long tail would squeeze everything else into one bar.
    low, top = values.min(), min(values.max(), 2 * np.quantile(values, 0.99, method="higher"))
    width = (top - low) // 50 + 1 if given.dtype.is_integer() else (top - low) / 49.5 or 1
    heights = np.bincount(((values[values <= top] - low) // width).astype(np.int64))
    middles = low + (np.arange(len(heights)) + 0.5) * width - 0.5 * given.dtype.is_integer()
    beyond = int((values > top).sum())
    caption = f"Not drawn: {beyond:,} above {number(top)}, up to {number(values.max())}." if beyond else ""
    bars = series(y_title, middles, heights, type="bar")
    return Chart(title, figure([bars], x_title, y_title, bargap=0.05), caption)


def _cache_chart(figures: TraceFigures) -> Chart | None:
    if not figures["ideal_hit_ratio"]:
        return None
    sizes = [point["cache_tokens"] for point in figures["cache"]["lru"]]
    ratios = [point["hit_ratio"] for point in figures["cache"]["lru"]]
    ideal = series("ideal", sizes, [figures["ideal_hit_ratio"]] * len(sizes), line={"dash": "dot"})
    lines = [series("least recently used evicted", sizes, ratios, mode="lines+markers"), ideal]
    named = sizes[:: -math.ceil(len(sizes) / _MOST_TICKS)]
    names = [short_count(size) for size in named]
    if per_token := figures["cache"]["bytes_per_token"]:
        names = [f"{short_count(size)}<br>{size_in_bytes(size * per_token)}" for size in named]
    ticks = {"type": "log", "tickvals": named, "ticktext": names}
    plot = figure(lines, "cache size, tokens", "hit ratio", xaxis=ticks, yaxis={"tickformat": ".0%", "range": [0, 1]})
    return Chart("Hit ratio against cache size", plot, "Running requests need room besides.")
