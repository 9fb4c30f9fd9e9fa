"""A run's figures on one screen: first whether to trust them, then the figures themselves."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tracekit.analysis.explain.view import why_slow_line
from tracekit.analysis.metric_table import COSTS
from tracekit.analysis.render.view import Line, Table, Tone, View, counted, moment, number, percent, price, stretch
from tracekit.analysis.replies import reply_lines
from tracekit.analysis.report.figures import ReportFigures, TimeSlice
from tracekit.analysis.report.prediction import prediction_lines
from tracekit.analysis.report.tables import batch_table, group_table, latency_tables
from tracekit.analysis.slo import SloFigures, parse_slo
from tracekit.analysis.verdict.view import episode_tables
from tracekit.common.units import SECOND, format_time
from tracekit.run.schema import RunInfo

_LOAD_TONES: dict[str, Tone] = {"steady": "good", "saturated": "good", "too_short": "warn"}
_QUOTED_CHARS = 160


def report_view(info: RunInfo, figures: ReportFigures, *, quote_errors: bool = True, intervals: bool = False) -> View:
    """A server's error can echo a prompt, so a view that is for sharing leaves out `quote_errors`."""
    parts: list[Line | Table] = [
        *prediction_lines(figures["prediction"]),
        _load_verdict(figures),
        *([] if info.prediction else [_client_verdict(figures), _workload_verdict(figures)]),
        *why_slow_line(figures["why_slow"]),
        *map(_slo, figures["slos"]),
        *(Line("note", note["text"], "warn") for note in figures["notes"]),
        *_requests(figures, quote_errors),
        *reply_lines(figures["replies"]),
    ]
    if figures["requests"]["ok"]:
        parts += latency_tables(figures, intervals=intervals)
        for lines in (_load, _tokens, _cost, _cache, _server):
            parts += lines(figures)
        parts += episode_tables(figures["load"]["episodes"])
    if figures["batch_apis"]:
        parts.append(batch_table(figures))
    if figures["groups"]:
        parts.append(group_table(figures))
    return View(_title(info, figures), parts)


def _title(info: RunInfo, figures: ReportFigures) -> str:
    target = "the simulated server" if info.target.simulated else ", ".join(info.target.urls)
    where = f"predicted on {counted(len(info.target.urls), 'replica')}" if info.prediction else f"on {target}"
    facts = [f"{info.trace.name} {where}", *load_options(info)]
    facts += [f"{key}={value}" for key, value in info.labels.items()]
    return f"{figures['run']}{_slice_name(figures['slice'])}: {', '.join(facts)}"


def load_options(info: RunInfo) -> list[str]:
    options, facts = info.options, []
    if len(info.target.urls) > 1 and "router" in options:
        facts.append(f"{options['router']} router")
    if "mode" in options:
        facts.append(f"{options['mode']} loop")
    if options.get("concurrency"):
        facts.append(f"concurrency {options['concurrency']}")
    elif "speed" in options:
        facts.append(f"speed {_times(options['speed'])}")
    if options.get("scale", 1) != 1:
        facts.append(f"scale {_times(options['scale'])}")
    return facts


def _slice_name(time_slice: TimeSlice | None) -> str:
    if time_slice is None:
        return ""
    start, end = time_slice["from_s"] or 0, time_slice["to_s"]
    return f", from {moment(start)} to {'the end' if end is None else moment(end)}"


def _times(factor: float | str) -> str:
    return factor if isinstance(factor, str) else f"{float(f'{factor:.3g}'):,g}x"


def _load_verdict(figures: ReportFigures) -> Line:
    load = figures["load"]
    return Line(load["verdict"], load["words"], _LOAD_TONES.get(load["verdict"], "bad"))


def _client_verdict(figures: ReportFigures) -> Line:
    client = figures["client"]
    label, late_ms = f"client {client['verdict']}", client["lateness_p99_ms"]
    if client["verdict"] != "ok":
        return Line(label, client["words"], "bad")
    if late_ms is None:
        return Line(label, client["words"])
    return Line(label, f"{client['words']} It sent 99% of requests within {number(late_ms)} ms of their time.", "good")


def _workload_verdict(figures: ReportFigures) -> Line:
    verdict, words = figures["verdict"]["workload"], figures["workload"]["words"]
    if verdict is None:
        return Line("workload", words)
    return Line(verdict, words, "good" if verdict == "faithful" else "warn")


def _slo(slo: SloFigures) -> Line:
    def amount(value: float) -> str:
        return percent(value) if slo["unit"] == "share" else "infinite" if value == math.inf else f"{number(value)} ms"

    value, worst = slo["value"], slo["worst_window"]
    if value is None:
        sentences = ["nothing in this run measures it."]
    elif parse_slo(slo["slo"]).bounds_each:
        sentences = [f"{percent(value)} of requests are within it, and {percent(slo['limit'])} must be."]
    else:
        sentences = [f"{amount(value)}."]
    if not slo["met"] and slo["unknown"]:
        sentences.append(f"It is unknown for {counted(slo['unknown'], 'request')}, and unknown counts as a miss.")
    elif slo["infinite"]:
        sentences.append("A request that failed or was skipped counts as infinitely slow.")
    if worst and value is not None and not math.isclose(worst["value"], value):
        sentences.append(f"Worst at {stretch(worst['from_s'], worst['to_s'])}: {amount(worst['value'])}.")
    text = f"{slo['slo']}: {' '.join(sentences)}"
    return Line("SLO met", text, "good") if slo["met"] else Line("SLO missed", text, "bad")


def _requests(figures: ReportFigures, quote_errors: bool) -> Iterator[Line]:
    counts = figures["requests"]
    text = f"{counts['ok']:,} of {counts['total']:,} ok, {counts['failed']:,} failed"
    if counts["cancelled"]:
        text += f", {counts['cancelled']:,} cancelled"
    if counts["skipped"]:
        text += f", {counts['skipped']:,} skipped"
    text += f", in {format_time(figures['duration_s'] * SECOND)}." if figures["duration_s"] else "."
    if others := figures["unmeasured_requests"]:
        why = "outside --from and --to" if figures["slice"] else "sent only to warm the server"
        text += f" Not counted: {others:,} {why}."
    yield Line("Requests", text)
    for failure in figures["failures"]:
        text = f"{failure['count']:,} {failure['kind']}"
        if not failure["servers_fault"]:
            text += " (not the server's fault)"
        if quote_errors and failure["example"]:
            text += f": {failure['example'][:_QUOTED_CHARS]}"
        yield Line(failure["status"], text, "bad" if failure["status"] == "failed" else "warn")


def _load(figures: ReportFigures) -> Iterator[Line]:
    if not figures["duration_s"]:
        return
    text = f"{number(figures['throughput']['requests_per_s'])} requests/s"
    if steady := figures["steady_state"]:
        text += f" ({number(steady['throughput']['requests_per_s'])} while steady)"
    in_flight = figures["concurrency"]
    text += f", with {number(in_flight['mean'])} in flight on average and {number(in_flight['max'])} at most."
    asked, achieved = figures["speedup"]["asked"], figures["speedup"]["achieved"]
    if achieved and (asked is None or _times(asked) != _times(achieved)):
        text += f" The trace ran at {_times(achieved)} its recorded speed."
    yield Line("Load", text)
    if good := figures["goodput"]:
        text = f"{number(good['requests_per_s'])} requests/s were within the bounds: {percent(good['share'])} of all."
        yield Line("Goodput", text)
    if (slots := figures["prefill_slots"])["limit"]:
        text = f"{number(slots['mean'])} of {slots['limit']} slots in use on average, {number(slots['max'])} at most."
        yield Line("Prefill", text)


def _tokens(figures: ReportFigures) -> Iterator[Line]:
    rates: Mapping[str, Any] = figures["throughput"]
    about = "about " if figures["workload"]["estimated_requests"] else ""
    units = {"per_s": "/s", "per_min": "/min", "per_s_per_gpu": "/s per GPU", "per_s_per_user": "/s per user"}
    for label, name in (("Tokens in", "input_tokens"), ("Tokens out", "output_tokens")):
        values = {unit: rates.get(f"{name}_{suffix}") for suffix, unit in units.items()}
        if known := [number(value) + unit for unit, value in values.items() if value is not None]:
            yield Line(label, f"{about}{', '.join(known)}.")


def _cost(figures: ReportFigures) -> Iterator[Line]:
    costs: Mapping[str, Any] | None = figures["cost"]
    if costs:
        prices = [f"{price(costs[name])} per {cost.title}" for name, cost in COSTS.items() if costs[name] is not None]
        basis = f"{counted(costs['gpus'], 'GPU')} at {costs['gpu_cost']:g} per GPU-hour"
        yield Line("Cost", f"{', or '.join(prices) or 'Unknown'}. That is for {basis}, at this run's load.")


def _cache(figures: ReportFigures) -> Iterator[Line]:
    seen, ideal, recorded = figures["cache_hit_ratio"], figures["ideal_hit_ratio"], figures["recorded_hit_ratio"]
    sentences = ["Not reported by the server." if seen is None else f"{percent(seen)} of prompt tokens."]
    if ideal is not None:
        sentences.append(f"A cache that never evicts would get {percent(ideal)}.")
    if recorded is not None:
        sentences.append(f"The recording had {percent(recorded)}.")
    yield Line("Cache hits", " ".join(sentences))


def _server(figures: ReportFigures) -> Iterator[Line]:
    if not (server := figures["server"]):
        return
    readings = (
        ("queue at most {:,.0f}", server["waiting_max"]),
        ("batch at most {:,.0f}", server["running_max"]),
        ("KV use at most {:.1%}", server["kv_usage_max"]),
        ("cache hits {:.1%}", server["cache_hit_ratio"]),
        ("preemptions {:,.0f}", server["preemptions"] or None),
    )
    if known := [form.format(value) for form, value in readings if value is not None]:
        yield Line("Server", f"By its own metrics: {', '.join(known)}.")
