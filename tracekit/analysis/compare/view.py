"""A comparison for people: its verdict first, and then its figures."""

from collections.abc import Iterator

from tracekit.analysis.compare.estimates import metric_of
from tracekit.analysis.compare.figures import ChangeFigures, CompareFigures, SideComparison
from tracekit.analysis.compare.verdict import MEDIANS, signed
from tracekit.analysis.explain.changes import changes_words
from tracekit.analysis.metric_table import Latency, Share
from tracekit.analysis.render.view import Cell, Line, Table, Tone, View, counted, percent
from tracekit.analysis.replies import agreement_lines

_TONES: dict[str, Tone] = {"better": "good", "worse": "bad", "mixed": "warn"}


def compare_view(figures: CompareFigures) -> View:
    sides, comparisons = figures["sides"], figures["comparisons"]
    parts: list[Line | Table] = [line for comparison in comparisons for line in _verdict(comparison)]
    for side in sides:
        runs = f" ({side['runs']} runs)" if side["runs"] > 1 else ""
        kind = ", predicted" if side["predicted"] else ", simulated" if side["simulated"] else ""
        parts.append(Line(side["label"], side["path"] + runs + kind))
    if differences := figures["setup_differences"]:
        rows = [[name, *values] for name, values in differences.items()]
        parts.append(Table(["Set-up", *(side["label"] for side in sides)], rows, "A server's own flags are not seen."))
    else:
        parts.append(Line("Set-up", "The same, as far as the runs show. A server's own flags are not seen."))
    for comparison in comparisons:
        parts += _tables(comparison, figures["by"])
    return View(f"Comparison of {counted(figures['paired_requests'], 'paired request')}", parts)


def _verdict(comparison: SideComparison) -> Iterator[Line]:
    yield Line("Verdict", comparison["words"], _TONES.get(comparison["verdict"], "plain"))
    if comparison["causes"]:
        yield Line("Why", changes_words(comparison["causes"]))
    yield from agreement_lines(comparison["agreement"])
    for gate in comparison["gates"]:
        change = comparison["figures"].get(gate["figure"])
        if gate["known"] and change and change["change"] is not None:
            doubt = "" if change["word"] in ("better", "worse") else ", which may be noise"
            words = f"{comparison['side']} changed by {signed(gate['figure'], change['change'])}{doubt}."
        else:
            words = "cannot be checked, since a run ended early or has no finite value for it."
        label = "Gate failed" if gate["failed"] else "Gate passed"
        yield Line(label, f"{gate['condition']}: {words}", "bad" if gate["failed"] else "good")
    yield from (Line("Note", remark["words"], "warn") for remark in comparison["remarks"])


def _tables(comparison: SideComparison, by: str | None) -> Iterator[Table]:
    side, has_repeats = comparison["side"], comparison["unit"] == "run"
    columns = ["A", side, "change", "between runs" if has_repeats else "along the run", ""]
    caption = (
        "Latencies count from when a request was due, and a failed one is infinite. "
        f"A change under {comparison['floor'] * 100:g}% names no winner."
    )
    if not has_repeats:
        caption += " The verdict holds within this run: one run cannot show how much runs differ."
    rows = [_row(name, change) for name, change in comparison["figures"].items()]
    yield _table([f"{side} against A", *columns], rows, caption)
    for name in MEDIANS:
        groups = [group for group in comparison["groups"] if name in group["figures"]]
        rows = [[group["label"], group["requests"], *_row(name, group["figures"][name])[1:]] for group in groups]
        if rows:
            yield _table([f"{name} (ms) by {by}", "requests", *columns], rows)


def _table(columns: list[str], rows: list[list[Cell]], caption: str = "") -> Table:
    """The ranges, which come last but one, are left out where there is no room."""
    hint = f"{caption} A wider terminal shows each change's range.".lstrip()
    narrow = Table([*columns[:-2], columns[-1]], [[*row[:-2], row[-1]] for row in rows], hint)
    return Table(columns, rows, caption, narrow)


def _row(name: str, change: ChangeFigures) -> list[Cell]:
    metric = metric_of(name)[0]
    return [
        f"{name} (ms)" if isinstance(metric, Latency) else name,
        *(percent(value) if isinstance(metric, Share) else value for value in (change["baseline"], change["value"])),
        None if change["change"] is None else signed(name, change["change"]),
        " to ".join(signed(name, end) for end in change["interval"]) if change["interval"] else None,
        "may be worse" if change["doubtful"] else change["word"],
    ]
