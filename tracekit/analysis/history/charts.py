"""Each figure of many runs over time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracekit.analysis.history.figures import HistoryFigures, RunRow
from tracekit.analysis.history.view import problems_of
from tracekit.analysis.metric_table import COSTS, HEADLINES, RATES, SHARES
from tracekit.analysis.render.charts import FROM_ZERO, RED, Series, limit_line, line
from tracekit.analysis.render.page import COLORS, TIME_CHART, Chart, figure, label, series
from tracekit.analysis.slo import parse_slo

_LINE_COLORS = [color for color in COLORS if color != RED]  # red is for runs that went wrong

ValueOf = Callable[[Mapping[str, Any]], float | None]


@dataclass(frozen=True)
class _Runs:
    lines: dict[str, list[RunRow]]  # runs that can be compared with one another, by their name in the legend
    places: dict[str, Any]  # on the x axis, by run
    x_title: str

    def chart(self, title: str, unit: str, value_of: ValueOf, limits: Mapping[str, float], **y_axis: object) -> Chart:
        data: list[Series] = []
        for index, (name, rows) in enumerate(self.lines.items()):
            color = _LINE_COLORS[index % len(_LINE_COLORS)]
            hover = {"text": list(map(_about, rows)), "hovertemplate": "%{y}<br>%{text}<extra></extra>"}
            data += line(
                name, self._x(rows), list(map(value_of, rows)), color, "solid", showlegend=len(self.lines) > 1, **hover
            )
        if data:
            ends = list(self.places.values())
            data += [limit_line(text, [ends[0], ends[-1]], limit) for text, limit in limits.items()]
            data += self._problem_marks(value_of)
        layout: dict[str, Any] = {"yaxis": FROM_ZERO | y_axis, "meta": TIME_CHART, "showlegend": True, "height": 270}
        return Chart(title, figure(data, self.x_title, unit, **layout))

    def _x(self, rows: Sequence[RunRow]) -> list[Any]:
        return [self.places[row["run"]] for row in rows]

    def _problem_marks(self, value_of: ValueOf) -> list[Series]:
        """A run without the figure, such as one in which all failed, is marked on the axis."""
        bad = [row for rows in self.lines.values() for row in rows if problems_of(row)]
        style = {"mode": "markers", "marker": {"symbol": "x", "size": 7, "color": RED}, "hoverinfo": "text"}
        heights = [value_of(row) or 0 for row in bad]
        return [series("a problem", self._x(bad), heights, text=list(map(_about, bad)), **style)] if bad else []


def _about(row: RunRow) -> str:
    facts = [row["run"], *(f"{key}={value}" for key, value in row["labels"].items()), *problems_of(row)]
    return "<br>".join(map(label, facts))


def history_charts(figures: HistoryFigures) -> list[Chart]:
    return [chart for chart in _charts(figures) if chart.figure["data"]]


def _charts(figures: HistoryFigures) -> Iterator[Chart]:
    runs = _arranged(figures["runs"], figures["by"])
    slos = [parse_slo(slo["slo"]) for slo in figures["runs"][0]["slos"]]

    def limits(metric: str, statistic: str | None = None) -> dict[str, float]:
        return {slo.text: slo.limit for slo in slos if (slo.metric, slo.statistic) == (metric, statistic)}

    def at(*keys: str) -> ValueOf:
        def value_of(row: Any) -> Any:
            for key in keys:
                row = row and row[key]
            return row

        return value_of

    for latency in HEADLINES:
        for statistic in ("p50", "p99"):
            value_of = at("latencies", latency.key, statistic)
            yield runs.chart(f"{latency.title} {statistic}", "ms", value_of, limits(latency.name, statistic))
    for name, share in SHARES.items():
        if share.judged:
            yield runs.chart(share.title.capitalize(), "", at(name), limits(name), tickformat=".1~%")
    for name, rate in RATES.items():
        yield runs.chart(rate.title.capitalize(), "", at("throughput", name), {})
    for name, cost in COSTS.items():
        yield runs.chart(f"Cost of {cost.title}", "", at("cost", name), {})


def _arranged(rows: list[RunRow], by: str | None) -> _Runs:
    """A line joins only runs of one trace and load, and with `by` of one value of that label."""
    lines = defaultdict(list)
    has_one_setup = len({(row["trace_digest"], row["offered"]) for row in rows}) == 1
    names = {row["trace_digest"]: row["trace"] for row in rows}
    if len(set(names.values())) < len(names):
        names = {digest: f"{name} {digest[:6]}" for digest, name in names.items()}
    for row in rows:
        parts = [] if has_one_setup else [names[row["trace_digest"]], row["offered"]]
        if by:
            parts.insert(0, f"{by}={row['labels'].get(by, '')}")
        lines[", ".join(parts)].append(row)
    if all(row["started"] for row in rows):
        return _Runs(lines, {row["run"]: str(row["started"]).removesuffix("Z") for row in rows}, "started, UTC")
    return _Runs(lines, {row["run"]: place for place, row in enumerate(rows, 1)}, "run, in the table's order")
