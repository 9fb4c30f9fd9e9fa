"""A run's charts that are not over time: distributions, and what prompts cost."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.groups import split
from tracekit.analysis.intervals import Sample, sample_of
from tracekit.analysis.metric_table import JUDGED
from tracekit.analysis.render.charts import BLUE, FROM_ZERO, PERCENT, Series, all_of, line, log_axis
from tracekit.analysis.render.page import COLORS, Chart, figure, label, series
from tracekit.analysis.report.figures import ReportFigures
from tracekit.analysis.slo import Slo, parse_slo

_MOST_NINES, _POINTS = 4, 160
_MOST_DOTS = 4000
_EXTREME_DOTS = 200  # the slowest and the longest are the ones that a reader looks for


def distributions(ok: pl.DataFrame, gaps: Sample, figures: ReportFigures) -> Chart:
    """Percentiles are spaced by their nines, so that the tail gets room."""
    slos = [parse_slo(result["slo"]) for result in figures["slos"]]
    lines: list[Series] = []
    for color, latency in zip(COLORS, JUDGED.values(), strict=False):
        if latency.name == "answer" and figures["answer_ms"] == figures["ttft_ms"]:
            continue
        sample = sample_of(ok, latency.ms) if latency.per == "request" else gaps
        if not sample.count:
            continue
        nines = np.linspace(0, min(math.log10(sample.count), _MOST_NINES), _POINTS)
        shares = 1 - 10**-nines
        hover = {"text": [f"p{100 * share:.4g}" for share in shares], "hovertemplate": "%{text}: %{y:,.4~g} ms"}
        lines += line(latency.title, nines, [sample.quantile(share) for share in shares], color, "solid", **hover)
        lines += [_limit_mark(slo, color) for slo in slos if slo.metric == latency.name and _percentile_of(slo)]
    ticks = {"tickvals": [math.log10(2), 1, 2, 3, 4], "ticktext": ["p50", "p90", "p99", "p99.9", "p99.99"]}
    drawn = figure(lines, "percentile", "ms", xaxis=ticks, yaxis=log_axis(all_of(lines)), showlegend=True, height=340)
    return Chart("Distributions", drawn, "Of ok requests, and of their chunks for ITL.", wide=True)


def _percentile_of(slo: Slo) -> float | None:
    return float(slo.statistic[1:]) if slo.statistic and slo.statistic.startswith("p") else None


def _limit_mark(slo: Slo, color: str) -> Series:
    nines = -math.log10(1 - (_percentile_of(slo) or 0) / 100)
    return series(slo.text, [nines], [slo.limit], mode="markers", marker={"symbol": "x", "size": 9, "color": color})


def prompt_charts(ok: pl.DataFrame) -> Iterator[Chart]:
    yield _ttft_against_length(ok)
    yield _hits_by_turn(ok)


def _ttft_against_length(ok: pl.DataFrame) -> Chart:
    length = pl.col("input_tokens") - pl.col("cached_tokens").fill_null(0)
    dots = shown = ok.select("id", metrics.ttft_ms(), length=length).drop_nulls()
    caption = "The lower edge is the cost of prefill. What lies above it waited."
    if dots.height > _MOST_DOTS:
        extremes = [dots.top_k(_EXTREME_DOTS, by=column) for column in ("ttft_ms", "length")]
        shown = pl.concat([*extremes, dots.sample(_MOST_DOTS - 2 * _EXTREME_DOTS, seed=0)]).unique("id")
        caption += f" {shown.height:,} of {dots.height:,} requests: the slowest, the longest, and a sample of the rest."
    style = {"mode": "markers", "marker": {"size": 5, "opacity": 0.45}, "text": shown["id"].cast(pl.String)}
    hover = "request %{text}: %{x:,} tokens, %{y:,.1f} ms<extra></extra>"
    data = [series("", shown["length"], shown["ttft_ms"], hovertemplate=hover, **style)] if dots.height else []
    what = "uncached prompt" if ok["cached_tokens"].count() else "prompt"
    drawn = figure(data, f"{what} tokens", "TTFT, ms", xaxis=FROM_ZERO, yaxis=FROM_ZERO)
    return Chart(f"TTFT against {what} length", drawn, caption)


def _hits_by_turn(ok: pl.DataFrame) -> Chart:
    turns = split(ok.select("turn", pl.col("^.*_tokens$")), "turn")
    bars = []
    for name, ratio, color in (("seen", metrics.hit_ratio(), BLUE), ("ideal", metrics.ideal_hit_ratio(), "#cbd5e1")):
        ratios = [rows.select(ratio).item() for rows in turns.values()]
        if any(value is not None for value in ratios):
            bars.append(
                {"type": "bar", "name": name, "x": list(map(label, turns)), "y": ratios, "marker": {"color": color}}
            )
    drawn = figure(bars, "turn", "", xaxis={"type": "category"}, yaxis=PERCENT, showlegend=True)
    return Chart("Cache hit ratio by turn", drawn, "Beside that of a cache that never evicts.")
