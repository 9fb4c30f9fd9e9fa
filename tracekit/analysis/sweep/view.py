"""A sweep's answer: as the object that `sweep --json` prints, in users' terms, and as charts."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from tracekit.analysis.render.page import Chart, figure, series
from tracekit.analysis.render.view import Cell, Line, Table, View, number, percent
from tracekit.analysis.report.summary import Figures
from tracekit.analysis.sweep.search import Step, bracket

_FROM_REPORT = (
    *("run", "ended", "verdict", "requests", "ttft_ms", "tpot_ms", "e2e_ms"),
    *("cache_hit_ratio", "throughput", "speedup", "slos"),
)
_IN_WORDS = {
    "scale": "{:g} times the trace's traffic",
    "speed": "{:g} times the trace's speed",
    "concurrency": "a concurrency of {:g}",
}
_FAULTS = {"overloaded": "it is overloaded", "errors": "its requests fail"}
_KEPT_PACE = 0.9


def sweep_figures(by: str, slos: Sequence[str], done: Sequence[tuple[Step, Figures]], *, finished: bool) -> Figures:
    """`done` has each step with its run's report."""
    steps = {
        step.level: asdict(step) | {name: report[name] for name in _FROM_REPORT}
        for step, report in sorted(done, key=lambda each: each[0].level)
    }
    best, limit = bracket([step for step, _ in done])
    return {
        "by": by,
        "slos": list(slos),
        "simulated": any(report["simulated"] for _, report in done),
        "finished": finished,
        "best": best and best.level,
        "best_step": best and steps[best.level],
        "limit": limit and limit.level,
        "limited_by": limit and ("client" if limit.outcome == "client_behind" else limit.missed[0]),
        "steps": list(steps.values()),
    }


def outcome_in_words(outcome: str, missed: Sequence[str]) -> str:
    if outcome != "failed":
        return outcome.replace("_", " ")
    return missed[0] if missed[0] in _FAULTS else f"missed {missed[0]}"


def sweep_view(figures: Figures) -> View:
    columns = [figures["by"], "TTFT p50", "p99", "TPOT p50", "p99", "hit ratio", "requests/s", "tokens/min in", "out"]
    caption = "Times are in ms, over the requests that were ok."
    caption += " * Stopped early." * any(step["ended"] == "stopped" for step in figures["steps"])
    table = Table([*columns, "failed", "result"], list(map(_row, figures["steps"])), caption)
    title = f"Sweep by {figures['by']}" + " (simulated)" * figures["simulated"]
    return View(
        title, [table, Line("SLOs", ", ".join(figures["slos"]) or "None: only overload counts."), *_answer(figures)]
    )


def _row(step: Figures) -> list[Cell]:
    return [
        f"{step['level']:g}" + "*" * (step["ended"] == "stopped"),
        *(step[metric][statistic] for metric in ("ttft_ms", "tpot_ms") for statistic in ("p50", "p99")),
        percent(step["cache_hit_ratio"]),
        *(step["throughput"][name] for name in ("requests_per_s", "input_tokens_per_min", "output_tokens_per_min")),
        step["requests"]["failed"],
        outcome_in_words(step["outcome"], step["missed"]),
    ]


def _answer(figures: Figures) -> Iterator[Line]:
    best, cause, load = figures["best_step"], figures["limited_by"], _IN_WORDS[figures["by"]].format
    if best:
        at_least = "at least " * (cause in (None, "client") or not figures["finished"])
        rates = f"{number(best['requests_per_s'])} requests/s and {number(best['live_sessions'])} live sessions"
        yield Line("Capacity", f"The server takes {at_least}{load(best['level'])}: {rates}.", "good")
    elif cause == "client" or not figures["finished"]:
        yield Line("Capacity", "Not known: no step has passed.", "warn")
    else:
        yield Line("Capacity", "No load that was tried passes.", "bad")
    if cause == "client":
        words = "tracekit fell behind, so the server's limit is not known. Give it idle cores and more --workers"
        yield Line("Limit", f"At {load(figures['limit'])}, {words}.", "warn")
    elif cause:
        yield Line("Limit", f"At {load(figures['limit'])}, {_FAULTS.get(cause, f'{cause} gives way first')}.")
    elif best and figures["finished"]:
        yield Line("Limit", "Not reached. A larger trace, or higher --levels, would load the server further.", "warn")
    if not figures["finished"]:
        yield Line("Note", "The sweep was interrupted.", "warn")
    if best:
        yield from (Line("Note", note, "warn") for note in _notes(figures, best))


def _notes(figures: Figures, best: Figures) -> Iterator[str]:
    if figures["by"] == "speed":
        yield "Speed leaves the cache's working set as it was, so this overstates room for more users. Try --by scale."
        if (achieved := best["speedup"]["achieved"]) and achieved < _KEPT_PACE * best["level"]:
            yield f"Turns wait for their replies, so the traffic really went {number(achieved)} times as fast."
    if best["verdict"]["load"] == "too_short":
        yield "The best step was too short to show a slowly growing backlog. Use a longer trace, or --loop."
    if best["requests"]["failed"]:
        yield f"{best['requests']['failed']:,} of the best step's requests failed. --slo 'error_rate<1%' bounds that."
    if lower := [f"{step['level']:g}" for step in figures["steps"] if step["level"] < best["level"] and step["missed"]]:
        yield f"A lower level did not pass ({', '.join(lower)}), so the answer is noisy. Use a longer trace."


def sweep_charts(figures: Figures) -> Iterator[Chart]:
    steps = [step for step in figures["steps"] if step["ended"] != "stopped"]
    caption = f"The steps that ran to their end, by {figures['by']}. A cross did not pass."
    points = {
        "mode": "lines+markers+text",
        "text": [f"{step['level']:g}" for step in steps],
        "textposition": "top center",
        "cliponaxis": False,
        "marker": {"size": 9, "symbol": ["circle" if step["outcome"] == "passed" else "x" for step in steps]},
    }
    requests, total, per_user = (
        [step["throughput"][name] for step in steps]
        for name in ("requests_per_s", "output_tokens_per_s", "output_tokens_per_s_per_user")
    )
    for name in ("TTFT", "TPOT", "E2E"):
        seen = [step[f"{name.lower()}_ms"] for step in steps]
        lines = [series(rank, requests, [each[rank] for each in seen], **points) for rank in ("p50", "p99")]
        yield Chart(
            f"{name} against throughput",
            figure(lines, "requests/s", "ms", yaxis={"type": "log", "minorloglabels": "complete"}),
            caption,
        )
    trade = figure([series("median user", total, per_user, **points)], "output tokens/s in all", "tokens/s per user")
    yield Chart("Each user's speed against the total", trade, caption)
