"""A run's charts over time. They share one axis, on which each marks the failures and the backlogs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.intervals import Floats
from tracekit.analysis.metric_table import JUDGED, Latency
from tracekit.analysis.phases import session_spans, spans
from tracekit.analysis.render import charts
from tracekit.analysis.render.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, TEAL, Series, limit_line, line
from tracekit.analysis.render.page import COLORS, TIME_CHART, Chart, figure, series
from tracekit.analysis.report.figures import ReportFigures
from tracekit.analysis.report.summary import server_readings
from tracekit.analysis.slo import parse_slo
from tracekit.analysis.steps.find import Steps
from tracekit.analysis.verdict.backlog import open_at
from tracekit.common.units import MS, SECOND

_REQUESTS_A_WINDOW, _LEAST_WINDOWS, _MOST_WINDOWS = 15, 12, 150
_MOMENTS = 500  # about as many as a chart has pixels
_MOST_SHADES = 100
_LONG_SILENCE = 12  # median gaps. Random arrivals leave such a silence once in 4,000, so it is an outage or a lull
_MISSED_READINGS = 2.5  # likewise for /metrics, which is read at a steady pace
_FAR_ABOVE = 20  # a limit this many times the highest point would flatten the lines, so it is not drawn


@dataclass(frozen=True)
class TimeAxis:
    first_ns: int
    last_ns: int
    window_ns: float
    failures: list[Series]
    shades: list[dict[str, Any]]

    @property
    def range_s(self) -> list[float]:
        return [self.first_ns / SECOND, self.last_ns / SECOND]

    def chart(self, title: str, lines: list[Series], unit: str, caption: str, **y_axis: object) -> Chart:
        layout: dict[str, Any] = {
            "xaxis": {"range": self.range_s},
            "yaxis": charts.FROM_ZERO | y_axis,
            "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
            "shapes": self.shades,
            "hovermode": "x unified",
            "showlegend": True,
            "meta": TIME_CHART,
            "height": 270,
        }
        return Chart(title, figure(lines and [*lines, *self.failures], "run time, s", unit, **layout), caption)

    def windows(
        self, rows: pl.DataFrame, at: str, values: dict[str, pl.Expr], *, count: int = 0, silence: float = _LONG_SILENCE
    ) -> pl.DataFrame:
        """`values` by window, each at its `time`. A row of nulls stands where no row came for `silence` usual gaps."""
        width_ns = (self.last_ns - self.first_ns) / count if count else self.window_ns
        rows = rows.filter(pl.col(at).is_between(self.first_ns, self.last_ns)).sort(at)
        gap = pl.col(at).diff()
        is_silence = gap > pl.max_horizontal(silence * gap.median(), width_ns)
        rows = rows.with_columns(
            stretch=is_silence.fill_null(False).cum_sum(), window=(pl.col(at) - self.first_ns) // width_ns
        )
        windows = rows.group_by("stretch", "window").agg(time=pl.col(at).mean() / SECOND, **values)
        breaks = windows.select(pl.col("stretch").unique())
        return pl.concat([windows, breaks], how="diagonal").sort("stretch", "window", nulls_last=True)


def time_axis(measured: pl.DataFrame, figures: ReportFigures) -> TimeAxis:
    first, last = measured.select(first=metrics.at_ns().min(), last=pl.max_horizontal("end_ns", "due_ns").max()).row(0)
    last += 1
    windows = min(max(measured.height // _REQUESTS_A_WINDOW, _LEAST_WINDOWS), _MOST_WINDOWS)
    shade = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
    shades = [
        shade | {"x0": episode["from_s"], "x1": episode["to_s"], "fillcolor": "rgba(202, 138, 4, 0.1)"}
        for episode in figures["load"]["episodes"][:_MOST_SHADES]
    ]
    return TimeAxis(first, last, (last - first) / windows, _failure_marks(measured, (last - first) / _MOMENTS), shades)


def _failure_marks(measured: pl.DataFrame, step_ns: float) -> list[Series]:
    failed = measured.filter(pl.col("status") == "failed")
    marks = failed.group_by(metrics.at_ns() // step_ns).agg(pl.len(), time=metrics.at_ns().mean() / SECOND).sort("time")
    style = {"mode": "markers", "marker": {"symbol": "line-ns-open", "size": 12, "color": RED}, "yaxis": "y2"}
    hover = {"customdata": marks["len"], "hovertemplate": "%{customdata}"}
    return [series("failed", marks["time"], [0.03] * marks.height, **style, **hover)] if marks.height else []


def load_charts(axis: TimeAxis, requests: pl.DataFrame) -> Iterator[Chart]:
    """Of all requests, since those that are not measured load the server too."""
    edges = np.linspace(axis.first_ns, axis.last_ns, round((axis.last_ns - axis.first_ns) / axis.window_ns) + 1)
    moments = np.linspace(axis.first_ns, axis.last_ns, _MOMENTS)

    def rate(name: str, times: pl.Series, color: str) -> list[Series]:
        per_s = np.histogram(times.drop_nulls().to_numpy(), edges)[0] * SECOND / axis.window_ns
        return line(name, (edges[:-1] + axis.window_ns / 2) / SECOND, per_s, color)

    def level(name: str, held: tuple[Floats, Floats], color: str) -> list[Series]:
        return line(name, moments / SECOND, open_at(*held, moments), color)

    rates = rate("due", requests["due_ns"], BLUE) + rate("ended ok", requests.filter(metrics.is_ok())["end_ns"], GREEN)
    caption = "Requests as they came due, and as they were answered."
    if axis.failures:
        caption += " On every chart, a red mark is a request that was due then, and failed."
    if axis.shades:
        caption += " Yellow is a backlog."
    yield axis.chart("Load", rates, "requests/s", caption)

    waiting = requests.select("due_ns", end_ns=pl.coalesce("first_token_ns", "end_ns"))
    levels = level("in flight", spans(requests, "sent_ns"), BLUE) + level("before first token", spans(waiting), ORANGE)
    if requests["session"].n_unique() < requests.height:
        levels += level("open sessions", session_spans(requests), GREY)
    yield axis.chart("Concurrency", levels, "requests", "A level that climbs while the load does not is a backlog.")


def latency_charts(axis: TimeAxis, measured: pl.DataFrame, figures: ReportFigures) -> Iterator[Chart]:
    slos = [parse_slo(result["slo"]) for result in figures["slos"]]
    for latency in JUDGED.values():
        own = [slo for slo in slos if slo.metric == latency.name]
        if latency.per != "request" or not (latency.headline or own):
            continue
        lines = _percentile_lines(axis, measured, latency)
        highest = max(filter(None, charts.all_of(lines)), default=0)
        lines += [limit_line(slo.text, axis.range_s, slo.limit) for slo in own if slo.limit < _FAR_ABOVE * highest]
        caption = "Of ok requests, by when they were due. A line breaks where there were none."
        if highest and any(slo.limit >= _FAR_ABOVE * highest for slo in own):
            caption += " An SLO's limit is far above this chart."
        yield axis.chart(latency.title, lines, "ms", caption)

    delays = {"lateness": metrics.lateness_ms().max(), "gate_wait": metrics.gate_wait_ms().max()}
    windows = axis.windows(measured, "due_ns", delays)
    lines = line("lateness", windows["time"], windows["lateness"], PURPLE)
    if figures["prefill_slots"]["limit"]:
        lines += line("gate wait", windows["time"], windows["gate_wait"], ORANGE)
    yield axis.chart("Before sending", lines, "ms", "The longest in each window. Lateness is tracekit's own error.")


def _percentile_lines(axis: TimeAxis, measured: pl.DataFrame, latency: Latency) -> list[Series]:
    known = measured.filter(metrics.is_ok()).select("due_ns", ms=latency.ms).drop_nulls()
    values = {name: metrics.percentile(pl.col("ms"), share) for name, share in metrics.PERCENTILES.items()}
    windows = axis.windows(known, "due_ns", values)
    colors = zip(values, (BLUE, TEAL, ORANGE), strict=True)
    return [drawn for name, color in colors for drawn in line(name, windows["time"], windows[name], color)]


def step_charts(axis: TimeAxis, steps: Steps) -> Iterator[Chart]:
    replicas = steps.replicas[: len(COLORS)]
    step_ms = pl.col("duration_ns").filter(~pl.col("after_idle")) / MS
    batches: list[Series] = []
    times: list[Series] = []
    for replica, color in zip(replicas, COLORS, strict=False):
        values = {"batch": pl.mean("decodes"), "median": step_ms.median(), "longest": step_ms.max()}
        windows = axis.windows(replica.frame(), "end_ns", values, count=_MOMENTS // 3)
        if len(replicas) == 1:
            batches += line("decoding", windows["time"], windows["batch"], BLUE)
            times += line("longest", windows["time"], windows["longest"], ORANGE)
            times += line("median", windows["time"], windows["median"], BLUE)
        else:
            name = f"replica {replica.name}"
            batches += line(name, windows["time"], windows["batch"], color)
            times += line(name, windows["time"], windows["median"], color, legendgroup=name)
            times += line(
                "longest", windows["time"], windows["longest"], color, "dot", legendgroup=name, showlegend=False
            )
    some = f" {len(replicas)} of {len(steps.replicas)} replicas." if len(replicas) < len(steps.replicas) else ""
    yield axis.chart("Batch size", batches, "requests", f"Requests that got a token in each step of the engine.{some}")
    caption = "A long step is a prefill or a pause." + (
        " Solid is the median, dotted the longest." * (len(replicas) > 1)
    )
    yield axis.chart("Step time", times, "ms", caption + some, **charts.log_axis(charts.all_of(times)))


def server_charts(axis: TimeAxis, server: pl.LazyFrame) -> Iterator[Chart]:
    servers = server_readings(server).partition_by("url")
    count = max(_MOMENTS // max(len(servers), 1), _LEAST_WINDOWS)
    values = {name: pl.mean(name) for name in ("waiting", "running", "kv_usage")}
    values["hits"] = metrics.hit_ratio("cache_hit_tokens", "cache_query_tokens")
    queues: list[Series] = []
    caches: list[Series] = []
    for index, readings in enumerate(servers):
        rows = axis.windows(readings, "at_ns", values, count=count, silence=_MISSED_READINGS)
        whose, one, other, dash = "", ORANGE, BLUE, "solid"
        if len(servers) > 1:
            one = other = COLORS[index % len(COLORS)]
            whose, dash = f" {readings['url'][0]}", "dot"
        queues += line(f"waiting{whose}", rows["time"], rows["waiting"], one)
        queues += line(f"running{whose}", rows["time"], rows["running"], other, dash)
        caches += line(f"KV use{whose}", rows["time"], rows["kv_usage"], one)
        caches += line(f"hit ratio{whose}", rows["time"], rows["hits"], other, dash)
    yield axis.chart("The server's queue", queues, "requests", "From its own metrics.")
    yield axis.chart("The server's cache", caches, "", "From its own metrics.", **charts.PERCENT)
