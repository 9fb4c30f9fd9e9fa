"""A comparison for people: sentences and tables, and charts with the sides overlaid."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.compare.comparison import LABELS, MEDIANS, Paired
from tracekit.analysis.compare.figures import LATENCY, SHARES
from tracekit.analysis.compare.sides import Side
from tracekit.analysis.render.page import Chart, figure, series
from tracekit.analysis.render.view import Cell, Line, Table, Tone, View, counted, percent
from tracekit.analysis.report.summary import Figures
from tracekit.common.units import SECOND

_TONES: dict[str, Tone] = {"better": "good", "worse": "bad", "mixed": "warn"}
_HEADLINES = {
    "better": "{} is better than A in {better}",
    "worse": "{} is worse than A in {worse}",
    "mixed": "{} is better than A in {better} but worse in {worse}",
    "no real difference": "No real difference between {} and A in a typical request",
    "cannot tell": "Cannot tell whether {} is better or worse than A",
}
_WINDOWS, _MOST_NAMED = 40, 3


def compare_view(figures: Figures) -> View:
    sides = figures["sides"]
    parts: list[Line | Table] = [
        Line(
            side["label"],
            side["path"] + f" ({side['runs']} runs)" * (side["runs"] > 1) + ", simulated" * side["simulated"],
        )
        for side in sides
    ]
    if differences := figures["setup_differences"]:
        rows = [[name, *values] for name, values in differences.items()]
        parts.append(Table(["Set-up", *(side["label"] for side in sides)], rows, "A server's own flags are not seen."))
    else:
        parts.append(Line("Set-up", "The same, as far as the runs show. A server's own flags are not seen."))
    for comparison in figures["comparisons"]:
        parts += _comparison(comparison, figures)
    return View(f"Comparison of {counted(figures['paired_requests'], 'paired request')}", parts)


def _comparison(comparison: Figures, figures: Figures) -> Iterator[Line | Table]:
    side, changes, floor = comparison["side"], comparison["figures"], f"{comparison['floor'] * 100:g}%"
    columns = ["A", side, "change", f"{figures['confidence']:.0%} interval", ""]
    caption = "Latencies count from when a request was due, and a failed one is infinite."
    yield _table([f"{side} against A", *columns], [_row(name, change) for name, change in changes.items()], caption)
    for name in MEDIANS:
        groups = [group for group in comparison["groups"] if name in group["figures"]]
        rows = [[group["label"], group["requests"], *_row(name, group["figures"][name])[1:]] for group in groups]
        if rows:
            yield _table([f"{name} (ms) by {figures['by']}", "requests", *columns], rows)
    better, worse = (_found_in(changes, word) for word in ("better", "worse"))
    headline = _HEADLINES[comparison["verdict"]].format(side, better=better, worse=worse)
    if comparison["unit"] == "run":
        scope = f", across runs. No winner is named under {floor}."
    else:
        scope = f", within this run. One run cannot see the noise between runs, so no winner is named under {floor}."
    yield Line("Verdict", headline + scope, _TONES.get(comparison["verdict"], "plain"))
    yield from (Line("Note", remark["words"], "warn") for remark in comparison["remarks"])
    for gate in comparison["gates"]:
        if gate["known"]:
            _, _, _, change, _, word = _row(gate["figure"], changes[gate["figure"]])
            doubt = "" if word in ("better", "worse") else ", which may be noise"
            words = f"{side} changed by {change}{doubt}."
        else:
            words = "cannot be checked, since a run ended early or has no finite value for it."
        label = "Gate failed" if gate["failed"] else "Gate passed"
        yield Line(label, f"{gate['condition']}: {words}", "bad" if gate["failed"] else "good")


def _found_in(changes: Figures, word: str) -> str:
    """The figures behind a verdict, so that one of them is not taken for all. Many go by their metric's name."""
    names = [name for name, change in changes.items() if change["word"] == word and name != "cache_hit_ratio"]
    if len(names) > _MOST_NAMED:
        names = list(dict.fromkeys(name.partition("_")[0] if LATENCY.fullmatch(name) else name for name in names))
    return " and ".join(", ".join(names).rsplit(", ", 1))


def _table(columns: list[str], rows: list[list[Cell]], caption: str = "") -> Table:
    """The intervals, which come last but one, are left out where there is no room."""
    hint = f"{caption} A wider terminal shows intervals.".lstrip()
    narrow = Table([*columns[:-2], columns[-1]], [[*row[:-2], row[-1]] for row in rows], hint)
    return Table(columns, rows, caption, narrow)


def _row(name: str, change: Figures) -> list[Cell]:
    def signed(share: float) -> str:
        return "+inf" if share == math.inf else f"{share * 100:+,.1f}{' pt' if name in SHARES else '%'}"

    return [
        f"{name} (ms)" if LATENCY.fullmatch(name) else name,
        *(percent(change[side]) if name in SHARES else change[side] for side in ("baseline", "value")),
        None if change["change"] is None else signed(change["change"]),
        change["interval"] and " to ".join(map(signed, change["interval"])),
        change["word"],
    ]


def compare_charts(sides: Sequence[Side], paired: Paired) -> Iterator[Chart]:
    names = [f"{label}: {side.path}" for label, side in zip(LABELS, sides, strict=False)]
    at_ns = paired[0][0].select(metrics.at_ns()).to_series()
    shares = np.r_[np.arange(0, 0.99, 0.005), np.linspace(0.99, 1, 11)]
    for metric in ("ttft", "tpot", "e2e"):
        spread, course = [], []
        for name, frames in zip(names, paired, strict=True):
            window = pl.int_range(pl.len()) * _WINDOWS // pl.len()
            seen = pl.concat(rows.select(at_ns, window=window, ms=metrics.user_ms(metric)) for rows in frames)
            if (seen := seen.drop_nulls()).height:
                spread.append(series(name, np.quantile(seen["ms"], shares, method="nearest"), shares * 100))
                medians = seen.group_by("window").agg(pl.col("ms").median(), at=pl.col("at_ns").mean()).sort("at")
                course.append(series(name, medians["at"] / SECOND, medians["ms"]))
        if spread:
            title, caption = metric.upper(), "A line that stops under 100% is missing its failed requests."
            yield Chart(
                title,
                figure(spread, "ms", "% of requests within", xaxis={"type": "log", "minorloglabels": "complete"}),
                caption,
            )
            over_time = figure(course, "time in A (s)", "ms", yaxis={"rangemode": "tozero"})
            yield Chart(f"{title} through the run", over_time, "The median of the same requests on each side.")
