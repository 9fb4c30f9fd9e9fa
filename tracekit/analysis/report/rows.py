"""A run's figures as flat rows, for a spreadsheet."""

from collections.abc import Mapping
from typing import Any

from tracekit.analysis.metric_table import COSTS, JUDGED, LATENCIES, SHARES
from tracekit.analysis.render.view import Cell, Table
from tracekit.analysis.report.figures import ReportFigures

_STATISTICS = ("mean", "p50", "p90", "p99")
_LATENCIES = [*JUDGED.values(), LATENCIES["session"]]


def report_table(figures: ReportFigures) -> Table:
    """One row for the whole run, then one for each group."""
    heading = figures["by"] or "group"
    rows = [{heading: "all"} | _figures(figures) | _context(figures)]
    rows += [{heading: group["label"]} | _figures(group) | _context(figures) for group in figures["groups"]]
    return Table(list(rows[0]), [[row.get(column) for column in rows[0]] for row in rows])


def _figures(part: Mapping[str, Any]) -> dict[str, Cell]:
    """Of the run, or of a group, which has fewer."""
    row: dict[str, Cell] = dict(part["requests"])
    for latency in _LATENCIES:
        row |= {f"{latency.name}_{name}_ms": part.get(latency.key, {}).get(name) for name in _STATISTICS}
    row |= {name: part[name] for name in SHARES}
    row |= part["throughput"]
    row["goodput"] = part["goodput"] and part["goodput"]["share"]
    if part.get("cost"):
        row |= {name: part["cost"][name] for name in COSTS}
    return row


def _context(figures: ReportFigures) -> dict[str, Any]:
    """What a row needs beside it to be read rightly, once it has been pasted somewhere else."""
    return {
        "run": figures["run"],
        "server": "predicted" if figures["prediction"] else "simulated" if figures["simulated"] else "real",
        "ended": figures["ended"],
        **figures["verdict"],
        "tokens_source": "estimate" if figures["workload"]["estimated_requests"] else "server",
    }
