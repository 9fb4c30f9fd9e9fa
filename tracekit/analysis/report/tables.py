"""The tables of a run's report."""

from collections.abc import Iterator, Mapping
from typing import Any

from tracekit.analysis.metric_table import HEADLINES, JUDGED, LATENCIES
from tracekit.analysis.render.view import Cell, Table, number, percent, stretch
from tracekit.analysis.report.figures import ReportFigures

_STATISTICS = ("mean", "p50", "p90", "p99")
_GROUP_STATISTICS = ("p50", "p99")

_MOST_GROUPS = 50

Distributions = dict[str, Mapping[str, Any]]
"""By the title of their row."""


def latency_tables(figures: ReportFigures, *, intervals: bool) -> Iterator[Table]:
    shown = _shown_latencies(figures)
    columns = [*_STATISTICS, "max"]
    rows = [[title, *(latency[column] for column in columns)] for title, latency in shown.items()]
    yield Table(["Latency, ms", *columns], rows, _latency_caption(figures))
    if intervals:
        yield _interval_table(figures, shown)


def _shown_latencies(figures: Mapping[str, Any]) -> Distributions:
    """Without the rows that would only repeat another."""
    names = [name for name in JUDGED if name != "answer" or figures["answer_ms"] != figures["ttft_ms"]]
    if figures["session_ms"]["count"] != figures["e2e_ms"]["count"] or figures["batch_apis"]:
        names.append("session")
    if figures["prefill_slots"]["limit"]:
        names += ["gate_wait", "ttft_from_due"]
    latencies = [LATENCIES[name] for name in names]
    shown = {one.title: figures[one.key] for one in latencies if figures[one.key]["count"] or one.headline}
    if steady := figures["steady_state"]:
        shown |= {f"Steady {one.title}": steady[one.key] for one in HEADLINES if steady[one.key]["count"]}
    return shown


def _latency_caption(figures: ReportFigures) -> str:
    counts = figures["requests"]
    sentences = []
    if counts["ok"] < counts["total"]:
        sentences.append("Only requests that were ok are in this table.")
    if "p99" in figures["e2e_ms"]["few_samples"] and counts["ok"] > 1:
        sentences.append("With under 1,000 requests, p99 rests on the slowest few.")
    is_cut = figures["ended"] != "complete" or figures["slice"]
    if is_cut and 0 < figures["session_ms"]["count"] < counts["ok"]:
        sentences.append("Session leaves out those that were cut short, which are often the longest.")
    if steady := figures["steady_state"]:
        span = stretch(steady["from_s"], steady["to_s"])
        sentences.append(f"Steady rows cover {span}, which leaves out warm-up and drain.")
    return " ".join(sentences)


def _interval_table(figures: ReportFigures, shown: Distributions) -> Table:
    def cell(interval: list[float] | None) -> Cell:
        return " to ".join(map(number, interval)) if interval else None

    rows = [[title, *(cell(latency["intervals"][name]) for name in _STATISTICS)] for title, latency in shown.items()]
    caption = "Where each figure would settle in a far longer run of such traffic, in 19 runs of 20."
    if not figures["intervals_hold"]:
        caption = "Do not rely on these: the run is short, or its slow spells are long. They are too narrow."
    return Table(["Interval, ms", *_STATISTICS], rows, caption)


def batch_table(figures: ReportFigures) -> Table:
    rows: list[list[Cell]] = []
    for batch in figures["batch_apis"]:
        counts, e2e = batch["requests"], batch["e2e_ms"]
        names: list[Cell] = [batch["api"], batch["model"], counts["ok"], counts["total"] - counts["ok"]]
        rows.append([*names, e2e["p50"], e2e["p99"], batch["input_tokens_per_s"], batch["mean_batch_size"]])
    is_all = sum(batch["requests"]["total"] for batch in figures["batch_apis"]) == figures["requests"]["total"]
    caption = "" if is_all else "These generate no text, so the latencies and rates above leave them out."
    return Table(["API", "model", "ok", "not ok", "E2E p50", "E2E p99", "tokens/s", "texts a request"], rows, caption)


def group_table(figures: ReportFigures) -> Table:
    def row(group: Mapping[str, Any]) -> list[Cell]:
        counts = group["requests"]
        cells = [group["label"], counts["ok"], counts["total"] - counts["ok"]]
        cells += [group[latency.key][name] for latency in HEADLINES for name in _GROUP_STATISTICS]
        cells.append(percent(group["cache_hit_ratio"]))
        if group["goodput"]:
            cells.append(percent(group["goodput"]["share"]))
        return cells

    latencies = [f"{latency.title} {name}" for latency in HEADLINES for name in _GROUP_STATISTICS]
    columns = [f"By {figures['by']}", "ok", "not ok", *latencies, "hits"]
    if figures["goodput"]:
        columns.append("good")
    groups = figures["groups"]
    more = f"The first {_MOST_GROUPS} of {len(groups):,}; --csv has all." if len(groups) > _MOST_GROUPS else ""
    return Table(columns, [row(group) for group in groups[:_MOST_GROUPS]], more)
