"""A trace's figures as a view and as charts."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from tracekit.analysis.render.page import Chart, figure, label, series
from tracekit.analysis.render.view import Cell, Line, Table, View, counted, number, percent
from tracekit.common.jsonio import Json
from tracekit.common.terminal import printable
from tracekit.common.units import MS, NS_PER_UNIT, SECOND, format_time

_BARS = "·▁▂▃▄▅▆▇█"
_SPREAD = ("mean", "min", "p50", "p90", "p99", "max")
_CONTENT = {"text": "recorded text", "blocks": "generated text, shared as traced", "lengths": "lengths only"}
_MOST_ROWS = 8
_DEEPEST = 12


def workload_view(figures: Json, *, sketch: bool = True) -> View:
    """`sketch` draws the rate over time in characters, for where there is no chart."""
    title = (
        f"{figures['trace']}: {counted(figures['requests'], 'request')} in {counted(figures['sessions'], 'session')}"
        f" over {format_time(figures['duration_s'] * SECOND)}"
    )
    parts: list[Line | Table] = [*_lines(figures, sketch), _lengths(figures)]
    parts += [_classes(name, figures[f"{name}s"]) for name in ("group", "model") if len(figures[f"{name}s"]) > 1]
    if figures["ideal_hit_ratio"] and (curve := figures["cache"]["lru"][-_MOST_ROWS:]):
        parts.append(
            Table(
                ["cache, tokens", *(_short(point["cache_tokens"]) for point in curve)],
                [["hit ratio", *(percent(point["hit_ratio"]) for point in curve)]],
                "A cache of prompts that evicts the least recently used. Running requests need room besides.",
            )
        )
    return View(title, parts)


def _lines(figures: Json, sketch: bool) -> Iterator[Line]:
    rate, burstiness = figures["rate_over_time"], figures["burstiness"]
    if figures["duration_s"]:
        peak = f"{number(rate['peak'])} in the busiest {format_time(rate['window_s'] * SECOND)}"
        uneven = "" if burstiness is None else f" Burstiness {burstiness:.2f}, where even is 0 and Poisson 1."
        yield Line("rate", f"{number(figures['requests_per_s'])} requests/s, and {peak}.{uneven}")
        if sketch:
            yield Line("", "".join(_BARS[int(np.ceil(value / rate["peak"] * 8))] for value in rate["requests_per_s"]))
    else:
        yield Line("rate", "Every request arrives at 0.")
    tokens = f"{number(figures['input_tokens'])} in and {number(figures['output_tokens'])} out"
    if estimated := figures["tokens_source"].get("estimate"):
        tokens += f", estimated for {counted(estimated, 'request')}"
    if unknown := max(figures["unknown_input_tokens"], figures["unknown_output_tokens"]):
        tokens += f", unknown for {counted(unknown, 'request')}"
    yield Line("tokens", f"{tokens}.")
    yield Line("cache", _cache(figures))
    if waiting := figures["requests_with_parents"]:
        joins = f", {figures['joins']:,} of them for several" if figures["joins"] else ""
        yield Line("order", f"{waiting:,} of the requests wait for an earlier one{joins}.")
    else:
        yield Line("order", "Every request goes by the clock.")
    models = f" Model: {figures['models'][0]['name']}." if len(figures["models"]) == 1 else ""
    content = "; ".join(_CONTENT[kind] for kind in figures["content"]).capitalize()
    yield Line("prompts", f"{content}. API: {', '.join(figures['api'])}.{models}")
    if figures["lead_in_requests"]:
        yield Line("lead-in", f"{counted(figures['lead_in_requests'], 'request')}, to warm the cache, not measured.")
    if set(figures["status"]) - {"ok"}:
        statuses = ", ".join(f"{count:,} {status}" for status, count in figures["status"].items())
        unsent = " Those rejected or retried are not replayed." if figures["not_replayed"] else ""
        yield Line("recorded", f"{statuses}.{unsent}", "warn")


def _cache(figures: Json) -> str:
    ideal, recorded = figures["ideal_hit_ratio"], figures["recorded_hit_ratio"]
    text = "The ideal hit ratio is unknown" if ideal is None else f"The ideal hit ratio is {percent(ideal)}"
    text += "." if recorded is None else f"; as recorded it was {percent(recorded)}."
    if wanted := figures["cache"]["tokens_for_share_of_ideal"]["90%"]:
        text += f" A cache of {wanted:,} tokens gets 90% of the ideal hits."
    if "lengths" in figures["content"]:
        text += " Lengths alone do not tell what the real prompts shared."
    return text


def _lengths(figures: Json) -> Table:
    rows: list[list[Cell]] = []
    for name, key, unit_ns in (
        ("input tokens", "input_length", None),
        ("output tokens", "output_length", None),
        ("requests in a session", "turns", None),
        ("think time", "think_ms", MS),
        ("time between arrivals", "interarrival_ms", MS),
    ):
        if spread := figures[key]:
            values = [spread[column] for column in _SPREAD]
            if unit_ns:
                rows.append([name, *(format_time(value * unit_ns) for value in values)])
            else:
                rows.append([name, values[0], *map(round, values[1:])])
    return Table(["", *_SPREAD], rows)


def _classes(name: str, totals: list[Json]) -> Table:
    numbers = ("requests", "sessions", "requests_per_s", "input_tokens", "output_tokens")
    return Table(
        [name, "requests", "sessions", "requests/s", "tokens in", "tokens out", "ideal hits"],
        [[row["name"], *(row[key] for key in numbers), percent(row["ideal_hit_ratio"])] for row in totals[:_MOST_ROWS]],
        f"The {_MOST_ROWS} largest." if len(totals) > _MOST_ROWS else "",
    )


def _short(tokens: int) -> str:
    """For a power of two."""
    step = min((tokens.bit_length() - 1) // 10, 3)
    return f"{tokens >> 10 * step}{['', 'K', 'M', 'G'][step]}"


def tree_text(tree: list[Json]) -> str:
    """One line for each request of a session."""
    lines = []
    for row in tree:
        rails = "│ " * min(row["depth"], _DEEPEST)
        notes = [f"{number(row['input_tokens'])} in, {number(row['output_tokens'])} out"]
        if len(row["parents"]) > 1:
            notes.append(f"joins {', '.join(f'#{parent}' for parent in row['parents'])}")
        if row["think_ns"]:
            notes.append(f"after {format_time(row['think_ns'])}")
        if row["status"] not in (None, "ok"):
            notes.append(row["status"])
        if row["text"] or row["role"] not in (None, "user"):
            notes.append(f"{row['role']}: {row['text']}" if row["text"] else row["role"])
        marker = f"{rails[:-2]}├─●" if row["opens"] else f"{rails}●"
        lines.append(f"{row['arrival_ns'] / SECOND:10.3f} s  {marker} #{row['id']}  {'  '.join(notes)}")
    return "\n".join(map(printable, lines))


def workload_charts(figures: Json, requests: pl.DataFrame) -> list[Chart]:
    turns = requests["session"].value_counts()["count"]
    charts = [
        _rate_chart(figures, requests),
        _histogram("Input length", requests["input_tokens"], "tokens in the whole prompt", "requests"),
        _histogram("Output length", requests["output_tokens"], "tokens", "requests"),
        _histogram("Session length", turns, "requests in a session", "sessions"),
        _histogram("Think time", requests["think_ns"] / SECOND, "seconds", "requests"),
        _histogram("Time between arrivals", requests["arrival_ns"].diff() / MS, "milliseconds", "requests"),
        _cache_chart(figures),
    ]
    return [chart for chart in charts if chart]


def _rate_chart(figures: Json, requests: pl.DataFrame) -> Chart:
    window_s, rates = (figures["rate_over_time"][key] for key in ("window_s", "requests_per_s"))
    unit = next(unit for unit in ("d", "h", "m", "s") if NS_PER_UNIT[unit] <= window_s * SECOND * 12)
    width = window_s * SECOND / NS_PER_UNIT[unit]
    window = (requests["arrival_ns"] // (window_s * SECOND)).clip(0, len(rates) - 1)
    weight = np.divide(rates, np.bincount(window).clip(min=1))  # one request's part of its window's rate
    largest = [row["name"] for row in figures["groups"][: _MOST_ROWS - 1] if row["name"] is not None]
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


def _cache_chart(figures: Json) -> Chart | None:
    if not figures["ideal_hit_ratio"]:
        return None
    sizes, ratios = ([point[key] for point in figures["cache"]["lru"]] for key in ("cache_tokens", "hit_ratio"))
    ideal = series("ideal", sizes, [figures["ideal_hit_ratio"]] * len(sizes), line={"dash": "dot"})
    lines = [series("least recently used evicted", sizes, ratios, mode="lines+markers"), ideal]
    ticks = {"type": "log", "tickvals": sizes, "ticktext": [label(_short(size)) for size in sizes]}
    plot = figure(lines, "cache size, tokens", "hit ratio", xaxis=ticks, yaxis={"tickformat": ".0%", "range": [0, 1]})
    return Chart("Hit ratio against cache size", plot, "Prompts only. Running requests need room besides.")
