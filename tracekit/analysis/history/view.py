"""Many runs as a table for people, and as rows for a spreadsheet."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tracekit.analysis.history.figures import HistoryFigures, RunRow
from tracekit.analysis.history.row import ROW_LATENCIES, STATISTICS
from tracekit.analysis.metric_table import COSTS, SHARES
from tracekit.analysis.render.view import Cell, Line, Table, View, counted, percent, price
from tracekit.analysis.report.figures import Note

_SHOWN_LATENCIES = (
    ("TTFT p50", "ttft_ms", "p50"),
    ("p99", "ttft_ms", "p99"),
    ("TPOT p50", "tpot_ms", "p50"),
    ("E2E p50", "e2e_ms", "p50"),
)
_WHOLE_ENDINGS = ("complete", "duration")


def notes_on_history(rows: Sequence[RunRow]) -> list[Note]:
    notes: list[Note] = []
    if (setups := len({(row["trace_digest"], row["offered"]) for row in rows})) > 1:
        text = f"These runs had {setups} different traces or loads. A figure can differ for that reason alone."
        notes.append({"kind": "setups", "text": text})
    if simulated := sum(row["simulated"] or row["predicted"] for row in rows):
        text = f"The server was simulated or predicted in {simulated:,} of {counted(len(rows), 'run')}."
        notes.append({"kind": "simulated", "text": text})
    return notes


def history_view(figures: HistoryFigures) -> View:
    rows = figures["runs"]
    dates = [row["started"][:10] for row in rows if row["started"]]
    title = counted(len(rows), "run") + (f", from {dates[0]} to {dates[-1]}" if dates else "")
    parts: list[Line | Table] = [
        *_slo_lines(rows),
        *(Line("note", note["text"], "warn") for note in figures["notes"]),
        *(Line("unread", run["error"], "bad") for run in figures["unread"]),
        _table(rows),
    ]
    return View(title, parts)


def _slo_lines(rows: Sequence[RunRow]) -> Iterator[Line]:
    for place, slo in enumerate(rows[0]["slos"]):
        if missed := [row for row in rows if not row["slos"][place]["met"]]:
            text = f"{slo['slo']}: by {len(missed):,} of {counted(len(rows), 'run')}, last by {missed[-1]['run']}."
            yield Line("SLO missed", text, "bad")
        else:
            yield Line("SLO met", f"{slo['slo']}: by every run.", "good")


def _table(rows: Sequence[RunRow]) -> Table:
    names = _short_names([row["run"] for row in rows])
    columns: list[tuple[str, Sequence[Cell]]] = [
        ("Run", names),
        ("started, UTC", [row["started"] and row["started"][:16].replace("T", " ") for row in rows]),
        *((key, [row["labels"].get(key) for row in rows]) for key in label_keys(rows)),
        ("verdict", [result_in_words(row) for row in rows]),
        ("errors", [percent(row["error_rate"]) for row in rows]),
    ]
    figures: Sequence[Mapping[str, Any]] = rows
    for heading, key, statistic in _SHOWN_LATENCIES:
        columns.append((heading, [row["latencies"][key][statistic] for row in figures]))
    columns.append(("tokens/s out", [row["throughput"]["output_tokens_per_s"] for row in rows]))
    columns.append(("hits", [percent(row["cache_hit_ratio"]) for row in rows]))
    if rows[0]["cost"]:
        columns.append(("cost/1M out", [price(row["cost"]["cost_per_million_output_tokens"]) for row in figures]))
    caption = "Times are in ms, of the requests that were ok. --csv has more figures."
    if judged := sum(row["verdict"]["load"] is not None for row in rows) % len(rows):
        caption += f" To save time, only the latest {judged} runs have a load verdict."
    return Table([heading for heading, _ in columns], list(zip(*(cells for _, cells in columns), strict=True)), caption)


def _short_names(paths: list[str]) -> list[str]:
    """Without the folder, unless it is needed to tell them apart."""
    names = [path.rpartition("/")[2] for path in paths]
    return names if len(set(names)) == len(names) else paths


def label_keys(rows: Sequence[RunRow]) -> list[str]:
    return list(Counter(key for row in rows for key in row["labels"]))


def problems_of(row: RunRow) -> list[str]:
    """Whatever went wrong in the run, or makes its figures doubtful."""
    verdict = row["verdict"]
    checks = {
        str(verdict["load"]): verdict["load"] in ("overloaded", "failing"),
        "none ok": not row["requests"]["ok"] and verdict["load"] != "failing",
        "SLO missed": not all(slo["met"] for slo in row["slos"]),
        row["ended"]: row["ended"] not in _WHOLE_ENDINGS,
        "client behind": verdict["client"] == "behind",
        "work differs": verdict["workload"] == "differs",
    }
    return [words for words, applies in checks.items() if applies]


def result_in_words(row: RunRow) -> str | None:
    return ", ".join(problems_of(row)) or row["verdict"]["load"]


def history_table(figures: HistoryFigures) -> Table:
    rows = [_flat(row) for row in figures["runs"]]
    fixed = list(rows[0])
    # A label that is named like a figure must not pass for it.
    labels = {key: f"label_{key}" if key in fixed else key for key in label_keys(figures["runs"])}
    cells = [
        [flat["run"], flat["started"], *map(row["labels"].get, labels), *list(flat.values())[2:]]
        for flat, row in zip(rows, figures["runs"], strict=True)
    ]
    return Table(["run", "started", *labels.values(), *fixed[2:]], cells)


def _flat(row: Mapping[str, Any]) -> dict[str, Cell]:
    flat: dict[str, Cell] = {name: row[name] for name in ("run", "started", "trace", "offered", "ended")}
    flat["server"] = "predicted" if row["predicted"] else "simulated" if row["simulated"] else "real"
    flat |= row["verdict"] | row["requests"]
    for latency in ROW_LATENCIES:
        flat |= {f"{latency.name}_{name}_ms": row["latencies"][latency.key][name] for name in STATISTICS}
    flat |= {name: row[name] for name in SHARES} | row["throughput"]
    if row["cost"]:
        flat |= {name: row["cost"][name] for name in COSTS}
    return flat | {slo["slo"]: "met" if slo["met"] else "missed" for slo in row["slos"]}
