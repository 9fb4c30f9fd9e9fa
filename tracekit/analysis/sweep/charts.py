"""A sweep's charts. Every step is in them, since the failing ones show where the limit is."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tracekit.analysis.metric_table import HEADLINES
from tracekit.analysis.render.charts import all_of, log_axis
from tracekit.analysis.render.page import Chart, figure, series
from tracekit.analysis.sweep.figures import StepFigures, SweepFigures

_KEY = "A cross did not pass, and * marks a step that was stopped early."
_LABELS_APART = 1.2  # along the x axis. The steps around the limit are so close that their labels would overprint.
_OFF_THE_CHART = 2  # an infinite value is drawn at this many times the highest other


def sweep_charts(figures: SweepFigures) -> Iterator[Chart]:
    steps = figures["steps"]
    for place, slo in enumerate(figures["slos"]):
        yield _slo_chart(figures["by"], steps, place, slo)
    yield from _throughput_charts(figures["by"], steps)


def _points(steps: Sequence[Mapping[str, Any]], places: Sequence[float | None]) -> dict[str, Any]:
    names = [f"{step['level']:g}{'*' if step['ended'] == 'stopped' else ''}" for step in steps]
    labels, last = [], 0.0
    for place, name in zip(places, names, strict=True):
        if place and not last / _LABELS_APART < place < last * _LABELS_APART:
            labels.append(name)
            last = place
        else:
            labels.append("")
    return {
        "mode": "lines+markers+text",
        "text": labels,
        "hovertext": names,
        "textposition": "top center",
        "cliponaxis": False,
        "marker": {"size": 9, "symbol": ["circle" if step["outcome"] == "passed" else "x" for step in steps]},
    }


def _slo_chart(by: str, steps: Sequence[StepFigures], place: int, text: str) -> Chart:
    results, levels = [step["slos"][place] for step in steps], [step["level"] for step in steps]
    is_time = results[0]["unit"] == "ms"
    unit = 1 if is_time else 100
    limit = results[0]["limit"] * unit
    values = [None if slo["value"] is None or slo["infinite"] else slo["value"] * unit for slo in results]
    top = _OFF_THE_CHART * max(limit, *(value or 0 for value in values))
    lost = [level for level, slo in zip(levels, results, strict=True) if slo["infinite"]]
    lines = [
        series("measured", levels, values, **_points(steps, levels)),
        series("SLO", [levels[0] / 1.05, levels[-1] * 1.05], [limit, limit], line={"dash": "dash"}),
    ]
    if lost:
        marker = {"size": 10, "symbol": "triangle-up"}
        lines.append(series("infinite: requests failed", lost, [top] * len(lost), mode="markers", marker=marker))
    axes = {"xaxis": log_axis(levels), "yaxis": log_axis(all_of(lines)) if is_time else {}}
    return Chart(text, figure(lines, by, "ms" if is_time else "% of requests", **axes), _KEY)


def _throughput_charts(by: str, steps: Sequence[Mapping[str, Any]]) -> Iterator[Chart]:
    caption = f"Each point is a step, labelled with its {by}. {_KEY}"
    requests, total, per_user = (
        [step["throughput"][name] for step in steps]
        for name in ("requests_per_s", "output_tokens_per_s", "output_tokens_per_s_per_user")
    )
    points = _points(steps, requests)
    for latency in HEADLINES:
        lines = [
            series(name, requests, [step[latency.key][name] for step in steps], **points) for name in ("p50", "p99")
        ]
        drawn = figure(lines, "requests/s", "ms", yaxis=log_axis(all_of(lines)))
        yield Chart(f"{latency.title} against throughput", drawn, caption)
    trade = figure([series("median user", total, per_user, **points)], "output tokens/s in all", "tokens/s per user")
    yield Chart("Each user's speed against the total", trade, caption)
