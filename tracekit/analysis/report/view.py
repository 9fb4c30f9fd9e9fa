"""A run's figures on one screen, and as one table for a spreadsheet."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tracekit.analysis.render.view import Cell, Line, Table, Tone, View, counted, moment, number, percent
from tracekit.analysis.report.summary import Figures
from tracekit.common.units import SECOND, format_time
from tracekit.run.schema import RunInfo

LATENCY_NAMES = {
    "ttft_ms": "TTFT",
    "answer_ms": "First answer token",
    "tpot_ms": "TPOT",
    "itl_ms": "ITL",
    "stall_ms": "Longest stall",
    "e2e_ms": "E2E",
    "session_ms": "Session",
}
_STATISTICS = ("mean", "p50", "p90", "p99")
_TONES: dict[str, Tone] = {"steady": "good", "saturated": "good", "too_short": "warn", "overloaded": "bad"}
_MOST_EPISODES, _MOST_GROUPS = 5, 50


def report_view(info: RunInfo, figures: Figures, *, quote_errors: bool = True) -> View:
    """A server's error can echo a prompt, so a view that is for sharing leaves out `quote_errors`."""
    load, client = figures["load"], figures["client"]
    client_tone: Tone = "bad" if client["verdict"] != "ok" else "plain" if client["lateness_p99_ms"] is None else "good"
    parts: list[Line | Table] = [
        Line(load["verdict"], load["words"], _TONES[load["verdict"]]),
        Line(f"client {client['verdict']}", _client(figures), client_tone),
        *_slos(figures),
        *(Line("note", note["text"], "warn") for note in figures["notes"]),
        *_requests(figures, quote_errors),
    ]
    if figures["requests"]["ok"]:
        parts += [_latencies(figures), *_rates(figures), *_episodes(load["episodes"])]
    if figures["groups"]:
        parts.append(_groups(figures))
    return View(_title(info, figures), parts)


def _title(info: RunInfo, figures: Figures) -> str:
    options = info.options
    target = "the simulated server" if info.target.simulated else ", ".join(info.target.urls)
    load = (
        f"concurrency {options['concurrency']}" if options.get("concurrency") else f"speed {_x(options.get('speed'))}"
    )
    scale = f", scale {_x(options['scale'])}" if options.get("scale", 1) != 1 else ""
    return f"{figures['run']}: {info.trace.name} on {target}, {options.get('mode')} loop, {load}{scale}"


def _x(factor: float | str | None) -> str:
    return number(factor) if factor is None or isinstance(factor, str) else f"{float(f'{factor:.3g}'):g}x"


def _span(span: Figures) -> str:
    return f"{span['from_s']:,.1f}-{moment(span['to_s'])}"


def _client(figures: Figures) -> str:
    client, read_delay = figures["client"], figures["read_delay_ms"]["p99"]
    if client["lateness_p99_ms"] is None:
        return str(client["words"])
    read = "" if read_delay is None else f", read delay {number(read_delay)} ms"
    late = f"lateness {number(client['lateness_p99_ms'])} ms"
    return f"{client['words']} At p99: {late}{read}. {counted(client['flagged'], 'request')} flagged."


def _slos(figures: Figures) -> Iterator[Line]:
    def amount(value: float, unit: str) -> str:
        return percent(value) if unit == "share" else "infinite" if value == math.inf else f"{number(value)} ms"

    for slo in figures["slos"]:
        text = "nothing in this run measures it" if slo["value"] is None else amount(slo["value"], slo["unit"])
        if slo["infinite"]:
            text += ", since a failed or skipped request never answers"
        elif slo["value"] is not None and slo["unit"] == "share" and not slo["slo"].startswith(("goodput", "error")):
            text += f" of requests are within it, and {percent(slo['limit'])} must be"
        if (worst := slo["worst_window"]) and not math.isclose(worst["value"], slo["value"]):
            text += f"; worst window {amount(worst['value'], slo['unit'])}, at {_span(worst)}"
        yield Line("SLO met" if slo["met"] else "SLO missed", f"{slo['slo']}: {text}.", "good" if slo["met"] else "bad")


def _requests(figures: Figures, quote_errors: bool) -> Iterator[Line]:
    counts = figures["requests"]
    text = f"{counts['ok']:,} of {counts['total']:,} ok, {counts['failed']:,} failed"
    text += "".join(f", {counts[status]:,} {status}" for status in ("cancelled", "skipped") if counts[status])
    text += f", in {format_time(figures['duration_s'] * SECOND)}." if figures["duration_s"] else "."
    if figures["unmeasured_requests"]:
        text += f" {figures['unmeasured_requests']:,} more are left out of the figures."
    yield Line("Requests", text)
    for failure in figures["failures"]:
        text = f"{failure['count']:,} {failure['kind']}"
        text += "" if failure["servers_fault"] else " (not the server's fault)"
        text += f": {failure['example'][:160]}" if quote_errors and failure["example"] else ""
        yield Line(failure["status"], text, "bad" if failure["status"] == "failed" else "warn")


def _figure(figure: Figures, name: str, *, interval: bool = False) -> str:
    text = number(figure[name]) + ("*" if name in figure["few_samples"] else "")
    low, high = map(number, figure["intervals"][name] or (None, None))
    return f"{text} ({low}-{high})" if interval and low != high else text


def _latencies(figures: Figures) -> Table:
    shown = {name: figures[key] for key, name in LATENCY_NAMES.items()}
    # Rows that would only repeat another.
    if figures["answer_ms"] == figures["ttft_ms"]:
        del shown["First answer token"]
    if figures["session_ms"]["count"] in (0, figures["e2e_ms"]["count"]):
        del shown["Session"]
    if figures["prefill_slots"]["limit"]:
        shown |= {"Gate wait": figures["gate_wait_ms"], "TTFT from due": figures["ttft_from_due_ms"]}
    caption = "Of ok requests."
    if figures["workload"]["estimated_requests"]:
        caption += " TPOT is an estimate."
    if steady := figures["steady_state"]:
        shown |= {f"Steady {LATENCY_NAMES[key]}": steady[key] for key in ("ttft_ms", "tpot_ms", "e2e_ms")}
        caption += f" Steady: {_span(steady)}, without warm-up and drain."
    if any(figure["few_samples"] for figure in shown.values()):
        caption += " * Too few samples."

    def rows(*, intervals: bool) -> list[list[Cell]]:
        return [
            [name, *(_figure(figure, statistic, interval=intervals) for statistic in _STATISTICS), figure["max"]]
            for name, figure in shown.items()
            if figure["count"] or name == "TTFT"
        ]

    plain = Table(["Latency, ms", *_STATISTICS, "max"], rows(intervals=False), caption)
    # An overloaded run's latencies tend to no value that an interval could hold.
    if figures["verdict"]["load"] == "overloaded" or not any(figures["e2e_ms"]["intervals"].values()):
        return plain
    caption += f" In brackets, 95% intervals{', which bursts make wide' if figures['load']['episodes'] else ''}."
    narrow = replace(plain, caption=f"{plain.caption} A wider terminal shows intervals.")
    return Table(plain.columns, rows(intervals=True), caption, narrow)


def _rates(figures: Figures) -> Iterator[Line]:
    rate = {name: number(value) for name, value in figures["throughput"].items()}
    busy, speedup, drift = figures["concurrency"], figures["speedup"], figures["workload"]["input_drift"]
    trimmed = figures["steady_state"]
    steady = f" ({number(trimmed['throughput']['requests_per_s'])} steady)" if trimmed else ""
    text = f"{rate['requests_per_s']} requests/s{steady}; {number(busy['mean'])} in flight on average, "
    text += f"{number(busy['max'])} at most."
    if speedup["achieved"]:
        text += f" Speed-up {_x(speedup['achieved'])}" + (
            f" of {_x(speedup['asked'])} asked." if speedup["asked"] else "."
        )
    yield Line("Load", text)
    if good := figures["goodput"]:
        yield Line("Goodput", f"{number(good['requests_per_s'])} requests/s, {percent(good['share'])} of requests.")
    about = "about " if figures["workload"]["estimated_requests"] else ""
    for label, name, extra in (
        ("Tokens in", "input_tokens", "" if drift is None else f"; {drift:+.1%} against the trace's lengths"),
        ("Tokens out", "output_tokens", f", {rate['output_tokens_per_s_per_user']}/s per user"),
    ):
        per_gpu = f", {rate[f'{name}_per_s_per_gpu']}/s per GPU"
        known = "".join(part for part in (per_gpu, extra) if "-/s" not in part)
        if figures["throughput"][f"{name}_per_s"] is not None:
            yield Line(label, f"{about}{rate[f'{name}_per_s']}/s, {rate[f'{name}_per_min']}/min{known}.")
    ratios = {"ideal": figures["ideal_hit_ratio"], "as recorded": figures["recorded_hit_ratio"]}
    seen = "not reported" if figures["cache_hit_ratio"] is None else f"{percent(figures['cache_hit_ratio'])} seen"
    others = "".join(f", {percent(ratio)} {name}" for name, ratio in ratios.items() if ratio is not None)
    start = {True: "; warm at the start", False: "; cold at the start", None: ""}[figures["cache_warm_at_start"]]
    yield Line("Cache hits", f"{seen}{others}{start}.")
    if (slots := figures["prefill_slots"])["limit"]:
        used = f"{number(slots['mean'])} of {slots['limit']} slots in use on average, {number(slots['max'])} at most."
        yield Line("Prefill", used)
    if server := figures["server"]:
        readings = (
            ("queue at most {:,.0f}", server["waiting_max"]),
            ("batch at most {:,.0f}", server["running_max"]),
            ("KV use at most {:.1%}", server["kv_usage_max"]),
            ("cache hits {:.1%}", server["cache_hit_ratio"]),
        )
        if known := ", ".join(form.format(value) for form, value in readings if value is not None):
            yield Line("Server", f"By its own metrics: {known}.")


def _episodes(episodes: list[Figures]) -> Iterator[Table]:
    largest = sorted(episodes, key=lambda episode: -episode["peak_backlog"])[:_MOST_EPISODES]
    rows = [
        [
            _span(one),
            one["peak_backlog"],
            one["offered_per_s"],
            one["sustained_per_s"],
            "yes" if one["drained"] else "no",
        ]
        for one in episodes
        if one in largest
    ]
    if rows:
        more = f"The largest of {len(episodes)}; --json has them all." if len(episodes) > len(rows) else ""
        yield Table(["Backlog episode", "peak", "offered/s", "sustained/s", "drained"], rows, more)


def _groups(figures: Figures) -> Table:
    shown = [(key, statistic) for key in ("ttft_ms", "tpot_ms", "e2e_ms") for statistic in ("p50", "p99")]
    columns = [f"By {figures['by']}", "ok", "not ok", *(f"{LATENCY_NAMES[key]} {name}" for key, name in shown), "hits"]
    rows = [
        [
            *(group["label"], group["requests"]["ok"], group["requests"]["total"] - group["requests"]["ok"]),
            *(_figure(group[key], name) for key, name in shown),
            percent(group["cache_hit_ratio"]),
            *([percent(group["goodput"]["share"])] if figures["goodput"] else []),
        ]
        for group in figures["groups"][:_MOST_GROUPS]
    ]
    more = (
        f"The first {len(rows)} of {len(figures['groups']):,}; --csv has all."
        if len(figures["groups"]) > len(rows)
        else ""
    )
    return Table([*columns, *(["good"] if figures["goodput"] else [])], rows, more)


def report_table(figures: Figures) -> Table:
    """One row for the whole run, then one for each group."""
    context = {"run": figures["run"], "server": "simulated" if figures["simulated"] else "real"}
    context |= {"ended": figures["ended"], **figures["verdict"]}
    context["tokens_source"] = "estimate" if figures["workload"]["estimated_requests"] else "server"

    def row(part: Figures) -> dict[str, Cell]:
        latencies = {
            f"{key.removesuffix('_ms')}_{name}_ms": part.get(key, {}).get(name)
            for key in LATENCY_NAMES
            for name in _STATISTICS
        }
        ratios = {name: part[name] for name in ("cache_hit_ratio", "ideal_hit_ratio")}
        good = {"goodput": (part["goodput"] or {}).get("share")}
        name = {figures["by"] or "group": part.get("label", "all")}
        return {**name, **part["requests"], **latencies, **ratios, **part["throughput"], **good, **context}

    rows = [row(part) for part in (figures, *figures["groups"])]
    return Table(list(rows[0]), [list(cells.values()) for cells in rows])
