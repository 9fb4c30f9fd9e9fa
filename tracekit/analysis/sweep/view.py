"""A sweep for people: its answer first, and then its steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tracekit.analysis.metric_table import COSTS, HEADLINES
from tracekit.analysis.pace import KEPT_PACE
from tracekit.analysis.render.view import Cell, Line, Table, View, counted, number, percent
from tracekit.analysis.sweep.figures import StepFigures, SweepFigures, SweepPlan
from tracekit.analysis.verdict.words import duration

_FAULTS = {
    "overloaded": "it is overloaded",
    "errors": "too many of its requests fail",
    "unproven": "the run cannot show that it keeps up",
}
# E2E follows from the other two, and the table is wide enough without it.
_TABLED = [latency for latency in HEADLINES if latency.ends_at != "end_ns"]
_STATISTICS = ("p50", "p99")


def load_in_words(by: str, level: float) -> str:
    if by == "replicas":
        return counted(int(level), "replica")
    if by == "concurrency":
        return f"a concurrency of {level:g}"
    what = "traffic" if by == "scale" else "speed"
    return f"the trace's own {what}" if level == 1 else f"{level:g} times the trace's {what}"


def outcome_in_words(outcome: str, missed: Sequence[str]) -> str:
    if outcome != "failed":
        return outcome.replace("_", " ")
    return missed[0] if missed[0] in _FAULTS else f"missed {missed[0]}"


def sweep_view(figures: SweepFigures) -> View:
    latencies = [f"{latency.title} {name}" for latency in _TABLED for name in _STATISTICS]
    columns = [figures["by"], *latencies, "hits", "req/s", "tokens/min in", "out", "failed", "result"]
    caption = "Times are in ms, over the requests that were ok."
    if any(step["ended"] == "stopped" for step in figures["steps"]):
        caption += " * Stopped early."
    slos = Line("SLOs", ", ".join(figures["slos"]) or "None: only overload and failures count.")
    parts: list[Line | Table] = [*_answer(figures), slos, Table(columns, list(map(_row, figures["steps"])), caption)]
    title = f"Sweep by {figures['by']}"
    if figures["prediction"]:
        return View(f"{title} (predicted by {figures['prediction']['twin']})", parts)
    return View(f"{title} (simulated)" if figures["simulated"] else title, parts)


def _row(step: Mapping[str, Any]) -> list[Cell]:
    return [
        f"{step['level']:g}{'*' if step['ended'] == 'stopped' else ''}",
        *(step[latency.key][name] for latency in _TABLED for name in _STATISTICS),
        percent(step["cache_hit_ratio"]),
        *(step["throughput"][name] for name in ("requests_per_s", "input_tokens_per_min", "output_tokens_per_min")),
        step["requests"]["failed"],
        outcome_in_words(step["outcome"], step["missed"]),
    ]


def _answer(figures: SweepFigures) -> Iterator[Line]:
    best, cause, limit = figures["best_step"], figures["limited_by"], figures["limit"]
    if best:
        yield Line("Capacity", _capacity(figures, best), "good")
    elif cause == "client" or not figures["finished"]:
        yield Line("Capacity", "Not known: no step has passed.", "warn")
    else:
        yield Line("Capacity", "No step that was tried passes.", "bad")
    if cause and limit:
        at = f"{'With' if figures['by'] == 'replicas' else 'At'} {load_in_words(figures['by'], limit)}"
        if cause == "client":
            words = "tracekit fell behind, so the server's limit is not known. Give it idle cores and more --workers"
            yield Line("Limit", f"{at}, {words}.", "warn")
        else:
            yield Line("Limit", f"{at}, {_FAULTS.get(cause, f'{cause} gives way first')}.")
    elif best and figures["finished"] and figures["by"] != "replicas":
        yield Line("Limit", "Not reached. A larger trace, or higher --levels, would load the server further.", "warn")
    if figures["prediction"] and not figures["prediction"]["trusted"]:
        yield Line("Not trusted", " ".join(figures["prediction"]["reasons"]), "warn")
    if figures["started_from"]:
        yield Line("Twin", f"It predicted {load_in_words(figures['by'], figures['started_from'])}.")
    if best and best["cost"]:
        yield Line("Cost", _cost(best["cost"]))
    if not figures["finished"]:
        yield Line("Note", "The sweep was interrupted.", "warn")
    if best:
        yield from (Line("Note", note, "warn") for note in _notes(figures, best))


def _capacity(figures: SweepFigures, best: StepFigures) -> str:
    load = load_in_words(figures["by"], best["level"])
    rates = f"{number(best['requests_per_s'])} requests/s and {number(best['live_sessions'])} live sessions"
    if figures["by"] == "replicas":
        return f"It takes {load} to serve {rates}."
    is_open = figures["limited_by"] in (None, "client") or not figures["finished"]
    return f"The server takes {'at least ' if is_open else ''}{load}: {rates}."


def _cost(costs: Mapping[str, Any]) -> str:
    prices = [f"{number(costs[name])} for {cost.title}" for name, cost in COSTS.items() if costs[name] is not None]
    return f"At that load, on {counted(costs['gpus'], 'GPU')}: {', or '.join(prices) or 'unknown'}."


def _notes(figures: SweepFigures, best: StepFigures) -> Iterator[str]:
    if figures["by"] == "speed":
        yield "Speed leaves the cache's working set as it was, so this overstates room for more users. Try --by scale."
        if (achieved := best["speedup"]["achieved"]) and achieved < KEPT_PACE * best["level"]:
            yield f"Turns wait for their replies, so the traffic really went {number(achieved)} times as fast."
    if best["verdict"]["load"] == "too_short":
        yield "The best step was too short to show a slowly growing backlog. Use a longer trace, or --loop."
    if best["verdict"]["workload"] == "differs":
        yield "In the best step the server did other work than the trace's. Its report says how."
    if best["requests"]["failed"]:
        yield f"{counted(best['requests']['failed'], 'request')} failed in the best step."
    inverse = figures["by"] == "replicas"
    lighter = [step for step in figures["steps"] if step["missed"] and (step["level"] < best["level"]) != inverse]
    if lighter:
        levels = ", ".join(f"{step['level']:g}" for step in lighter)
        yield f"A lighter step did not pass ({levels}), so the answer is noisy. Use a longer trace."


def plan_view(plan: SweepPlan) -> View:
    reach = f"--{plan['by']} begins at {plan['first_level']:g}, and goes no higher than {plan['highest_level']:,g}"
    lines = [Line("Steps", f"Up to {plan['most_steps']}. {reach}.")]
    if plan["most_s"] == 0:
        lines.append(Line("Time", "No step has a schedule to wait for, so they take as long as their work."))
    elif plan["most_s"] is None or plan["first_step_s"] is None:
        lines.append(Line("Time", "Not known, since the server sets the pace. Add --duration to bound each step."))
    else:
        words = (
            f"Up to {duration(plan['most_s'])} of sending, of which the first step takes "
            f"{duration(plan['first_step_s'])}. Each step also waits for its last replies."
        )
        lines.append(Line("Time", words))
    return View("Dry run: nothing was sent", lines)
