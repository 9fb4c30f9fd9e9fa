"""A run's HTML page. Its size does not grow with the run: charts show windows, quantiles and samples."""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.groups import split
from tracekit.analysis.intervals import Sample, sample_of
from tracekit.analysis.metric_table import HEADLINES, JUDGED
from tracekit.analysis.phases import session_spans, spans
from tracekit.analysis.render.page import COLORS, Chart, figure, label, series, write_page
from tracekit.analysis.report.figures import ReportFigures
from tracekit.analysis.report.summary import server_readings
from tracekit.analysis.report.timeline import timeline
from tracekit.analysis.report.view import report_view
from tracekit.analysis.verdict.backlog import Times, open_at
from tracekit.common.units import SECOND
from tracekit.run.read import Run

_MOST_WINDOWS, _MOST_READINGS, _MOST_DOTS, _MOST_SHADES = 150, 500, 4000, 100
_BLUE, _ORANGE, _GREEN, _PURPLE, _RED, _TEAL, _, _GREY = COLORS
_TIME = "run time, s"
_FROM_ZERO = {"rangemode": "tozero"}
_LOG = {"type": "log", "tickformat": ",~g", "minorloglabels": "complete"}

Series = dict[str, Any]


def write_report_page(
    path: Path, run: Run, requests: pl.DataFrame, gaps: Sample, figures: ReportFigures, *, with_text: bool
) -> None:
    view = report_view(run.info, figures, quote_errors=with_text)
    measured = requests.filter("measured", pl.col("due_ns").is_not_null())
    if measured.is_empty():
        write_page(path, view, [])
        return
    ok = measured.filter(metrics.is_ok())
    sessions, data = timeline(measured, run.chunks, with_text=with_text)
    charts = [*_over_time(measured, run.server, figures), _distributions(ok, gaps), *_prompts(ok), *sessions]
    script = (files("tracekit.analysis.report") / "timeline.js").read_text("utf-8")
    write_page(path, view, [chart for chart in charts if chart.figure["data"]], script=script, data=data)


def _line(name: str, x: object, y: Any, color: str, dash: str = "solid", **style: object) -> list[Series]:
    """No line at all where nothing is known."""
    values = pl.Series(y, dtype=pl.Float64).round_sig_figs(5)
    line = {"color": color, "dash": dash, "width": 1.6}
    mode = "lines+markers" if values.count() < 30 else "lines"
    style |= {"line": line, "mode": mode, "marker": {"size": 4}, "connectgaps": True}
    return [series(name, x, values, **style)] if values.count() else []


def _over_time(requests: pl.DataFrame, server: pl.LazyFrame, figures: ReportFigures) -> Iterator[Chart]:
    due, end = spans(requests)
    first, last = due.min(), max(end.max(), due.max()) + 1
    edges = np.linspace(first, last, min(max(requests.height // 25, 10), _MOST_WINDOWS) + 1)
    width = edges[1] - edges[0]
    middles = (edges[:-1] + width / 2) / SECOND
    moments = np.linspace(first, last, _MOST_READINGS)
    shades = [
        {"type": "rect", "x0": one["from_s"], "x1": one["to_s"], "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        | {"fillcolor": "rgba(220, 38, 38, 0.07)", "line": {"width": 0}}
        for one in figures["load"]["episodes"][:_MOST_SHADES]
    ]

    def chart(title: str, lines: list[Series], unit: str, caption: str, **y_axis: object) -> Chart:
        axes = {"xaxis": {"range": [first / SECOND, last / SECOND]}, "yaxis": _FROM_ZERO | y_axis}
        layout = axes | {"shapes": shades, "hovermode": "x unified", "showlegend": True, "meta": "time", "height": 250}
        return Chart(title, figure(lines, _TIME, unit, **layout), caption)

    def rate(name: str, times: Times, color: str) -> list[Series]:
        return _line(name, middles, np.histogram(times, edges)[0] * SECOND / width, color) if len(times) else []

    def level(name: str, held: tuple[Times, Times], color: str) -> list[Series]:
        return _line(name, moments / SECOND, open_at(*held, moments), color)

    ok = requests.filter(metrics.is_ok())
    failed = requests.filter(pl.col("status") == "failed")
    rates = [*rate("due", due, _BLUE), *rate("ok", spans(ok)[1], _GREEN), *rate("failed", spans(failed)[1], _RED)]
    shading = " Shaded: a backlog." if shades else ""
    yield chart("Load", rates, "requests/s", f"Requests as they came due, and as they ended.{shading}")

    waiting = requests.select("due_ns", end_ns=pl.coalesce("first_token_ns", "end_ns"))
    levels = level("in flight", spans(requests, "sent_ns"), _BLUE) + level(
        "before first token", spans(waiting), _ORANGE
    )
    if requests["session"].n_unique() < requests.height:
        levels += level("open sessions", session_spans(requests), _GREY)
    yield chart("Concurrency", levels, "requests", "A level that climbs while the load does not is a backlog.")

    window = (((pl.col("due_ns") - first) // width + 0.5) * width + first) / SECOND
    for title, metric in ((latency.title, latency.ms) for latency in HEADLINES):
        shares = {name: metrics.percentile(metric, share) for name, share in metrics.PERCENTILES.items()}
        windows = ok.group_by(time=window).agg(**shares).sort("time")
        colors = zip(shares, (_BLUE, _TEAL, _ORANGE), strict=True)
        lines = [line for name, color in colors for line in _line(name, windows["time"], windows[name], color)]
        yield chart(title, lines, "ms", "Of ok requests, by when they were due.")

    delays = {"lateness": metrics.lateness_ms(), "gate wait": metrics.gate_wait_ms()}
    windows = requests.group_by(time=window).agg(**{name: delay.max() for name, delay in delays.items()}).sort("time")
    lines = _line("lateness", windows["time"], windows["lateness"], _PURPLE)
    if figures["prefill_slots"]["limit"]:
        lines += _line("gate wait", windows["time"], windows["gate wait"], _ORANGE)
    yield chart("Before sending", lines, "ms", "The longest in each window. Lateness is tracekit's own error.")

    queues, shares_in_use = _server_lines(server, first, last)
    yield chart("The server's queue", queues, "requests", "From its own metrics.")
    yield chart("The server's cache", shares_in_use, "", "From its own metrics.", tickformat=".0%", range=[0, 1.03])


def _server_lines(server: pl.LazyFrame, first: float, last: float) -> tuple[list[Series], list[Series]]:
    readings = server_readings(server).filter(pl.col("at_ns").is_between(first, last))
    urls = readings["url"].n_unique()
    step = (last - first) / max(_MOST_READINGS // max(urls, 1), 20)
    windows = readings.group_by("url", pl.col("at_ns") // step, maintain_order=True).agg(
        pl.col("waiting", "running", "kv_usage").mean(),
        metrics.hit_ratio("cache_hit_tokens", "cache_query_tokens"),
        time=pl.col("at_ns").mean() / SECOND,
    )
    queues: list[Series] = []
    shares: list[Series] = []
    for index, ((url,), rows) in enumerate(windows.group_by("url", maintain_order=True)):
        whose = f" {url}" if urls > 1 else ""
        one, other = (COLORS[index % len(COLORS)],) * 2 if urls > 1 else (_ORANGE, _BLUE)
        dash = "dot" if urls > 1 else "solid"
        queues += _line(f"waiting{whose}", rows["time"], rows["waiting"], one)
        queues += _line(f"running{whose}", rows["time"], rows["running"], other, dash)
        shares += _line(f"KV use{whose}", rows["time"], rows["kv_usage"], one)
        shares += _line(f"hit ratio{whose}", rows["time"], rows["cache_hit_ratio"], other, dash)
    return queues, shares


def _distributions(ok: pl.DataFrame, gaps: Sample) -> Chart:
    samples = {one.title: sample_of(ok, one.ms) if one.per == "request" else gaps for one in JUDGED.values()}
    lines = []
    for color, (key, sample) in zip(COLORS, samples.items(), strict=False):
        # Evenly spaced in nines, so that the tail gets room, and only as far as the samples go.
        nines = np.linspace(0, min(np.log10(max(sample.count, 1)), 4), 160 if sample.count else 0)
        shares = 1 - 10**-nines
        hover: Series = {"text": [f"p{100 * share:.4g}" for share in shares], "hovertemplate": "%{text}: %{y:,.4~g} ms"}
        lines += _line(key, nines, [sample.quantile(share) for share in shares], color, **hover)
    ticks = {
        "tickvals": [0, np.log10(2).item(), 1, 2, 3, 4],
        "ticktext": ["min", "p50", "p90", "p99", "p99.9", "p99.99"],
    }
    drawn = figure(lines, "percentile", "ms", xaxis=ticks, yaxis=_LOG, showlegend=True)
    return Chart("Distributions", drawn, "Of ok requests, and of their chunks for ITL.", wide=True)


def _prompts(ok: pl.DataFrame) -> Iterator[Chart]:
    knows_cache = ok["cached_tokens"].count() > 0
    length = pl.col("input_tokens") - pl.col("cached_tokens").fill_null(0)
    dots = ok.select("id", metrics.ttft_ms(), length=length).drop_nulls()
    shown = dots.sample(min(dots.height, _MOST_DOTS), seed=0)
    style = {"mode": "markers", "marker": {"size": 5, "opacity": 0.45}, "text": shown["id"].cast(pl.String)}
    hover = "request %{text}: %{x:,} tokens, %{y:,.1f} ms<extra></extra>"
    data = [series("", shown["length"], shown["ttft_ms"], hovertemplate=hover, **style)] if dots.height else []
    what = "uncached prompt" if knows_cache else "prompt"
    caption = "The lower edge is the cost of prefill; what lies above it waited."
    caption += f" A sample of {shown.height:,}." if shown.height < dots.height else ""
    drawn = figure(data, f"{what} tokens", "TTFT, ms", xaxis=_FROM_ZERO, yaxis=_FROM_ZERO)
    yield Chart(f"TTFT against {what} length", drawn, caption)

    turns = split(ok.select("turn", pl.col("^.*_tokens$")), "turn")
    bars = []
    for name, ratio, color in (("seen", metrics.hit_ratio(), _BLUE), ("ideal", metrics.ideal_hit_ratio(), "#cbd5e1")):
        ratios = [rows.select(ratio).item() for rows in turns.values()]
        if any(value is not None for value in ratios):
            bars.append(
                {"type": "bar", "name": name, "x": list(map(label, turns)), "y": ratios, "marker": {"color": color}}
            )
    share = {"tickformat": ".0%", "hoverformat": ".1%", "range": [0, 1]}
    drawn = figure(bars, "turn", "", xaxis={"type": "category"}, yaxis=share, showlegend=True)
    yield Chart("Cache hit ratio by turn", drawn, "Beside that of a cache that never evicts.")
