"""A trace's figures as sentences and tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tracekit.analysis.render.view import Cell, Line, Table, View, counted, number, percent
from tracekit.common.terminal import printable
from tracekit.common.units import MS, NS_PER_UNIT, SECOND, format_time
from tracekit.content.describe.figures import CacheNeeds, TraceFigures, TreeRow

_BARS = "·▁▂▃▄▅▆▇█"
_SPREAD = ("mean", "min", "p50", "p90", "p99", "max")
_CONTENT = {"text": "recorded text", "blocks": "generated text, shared as traced", "lengths": "lengths only"}
_MOST_ROWS = 8
_DEEPEST = 12
_AT_ONCE_S = 0.001  # no server can tell such arrivals apart, and their rate would be in the millions


def workload_view(figures: TraceFigures, *, sketch: bool = True) -> View:
    """`sketch` draws the rate over time in characters, for where there is no chart."""
    title = (
        f"{figures['trace']}: {counted(figures['requests'], 'request')} in {counted(figures['sessions'], 'session')}"
        f" over {format_time(figures['duration_s'] * SECOND)}"
    )
    parts: list[Line | Table] = [*_lines(figures, sketch), _lengths(figures)]
    for name, totals in (("group", figures["groups"]), ("model", figures["models"])):
        if len(totals) > 1:
            parts.append(_classes(name, totals))
    if figures["ideal_hit_ratio"] and figures["cache"]["lru"]:
        parts.append(_cache_table(figures["cache"]))
    return View(title, parts)


def _cache_table(cache: CacheNeeds) -> Table:
    curve = cache["lru"][-_MOST_ROWS:]
    sizes = [point["cache_tokens"] for point in curve]
    rows = [["hit ratio", *(percent(point["hit_ratio"]) for point in curve)]]
    caption = "For a cache that evicts the least recently used. Running requests need room besides."
    if per_token := cache["bytes_per_token"]:
        rows.append(["size", *(size_in_bytes(size * per_token) for size in sizes)])
        caption += f" A token takes {size_in_bytes(per_token)} in 16 bits, and half of that in FP8."
    else:
        caption += " --kv-shape gives the sizes in bytes."
    return Table(["cache, tokens", *map(short_count, sizes)], rows, caption)


def _rate(figures: TraceFigures, sketch: bool) -> Iterator[Line]:
    rate, burstiness = figures["rate_over_time"], figures["burstiness"]
    if figures["duration_s"] < _AT_ONCE_S:
        yield Line("rate", "Every request arrives at once.")
        return
    text = f"{number(figures['requests_per_s'])} requests/s."
    if len(rate["requests_per_s"]) > 1:
        start, end = _option_time(rate["peak_from_s"]), _option_time(rate["peak_to_s"])
        text += f" The peak is {number(rate['peak'])}/s, from {start} to {end}."
    if burstiness is not None:
        text += f" Burstiness is {burstiness:.2f}, where even arrivals have 0 and random ones 1."
    yield Line("rate", text)
    if sketch and len(rate["requests_per_s"]) > 1:
        yield Line("", "".join(_BARS[int(np.ceil(value / rate["peak"] * 8))] for value in rate["requests_per_s"]))


def _option_time(seconds: float) -> str:
    """Exact, and as --from and --to take it."""
    whole = math.ceil(seconds)
    unit = next(unit for unit in "hms" if whole * SECOND % NS_PER_UNIT[unit] == 0) if whole else "s"
    return f"{whole * SECOND // NS_PER_UNIT[unit]}{unit}"


def _lines(figures: TraceFigures, sketch: bool) -> Iterator[Line]:
    yield from _rate(figures, sketch)
    tokens = f"{number(figures['input_tokens'])} in and {number(figures['output_tokens'])} out"
    if estimated := figures["tokens_source"].get("estimate"):
        tokens += f", estimated for {counted(estimated, 'request')}"
    if unknown := max(figures["unknown_input_tokens"], figures["unknown_output_tokens"]):
        tokens += f", unknown for {counted(unknown, 'request')}"
    yield Line("tokens", f"{tokens}.")
    for batch in figures["batch_apis"]:
        size = f"{number(batch['mean_texts'])} texts and {number(batch['mean_tokens'])} tokens"
        text = f"{counted(batch['requests'], 'request')}, with {size} on average."
        yield Line(batch["api"], f"{text} The cache figures and the lengths below leave them out.")
    yield Line("cache", _cache(figures))
    if waiting := figures["requests_with_parents"]:
        joins = f", {figures['joins']:,} of them for several" if figures["joins"] else ""
        yield Line("order", f"{waiting:,} of the requests wait for an earlier one{joins}.")
    else:
        yield Line("order", "Every request goes by the clock.")
    models = f" Model: {figures['models'][0]['name']}." if len(figures["models"]) == 1 else ""
    content = "; ".join(_CONTENT[kind] for kind in figures["content"]).capitalize()
    yield Line("prompts", f"{content}. API: {', '.join(figures['api'])}.{models}")
    if figures["lead_in_requests"]:
        yield Line("lead-in", f"{counted(figures['lead_in_requests'], 'request')}, to warm the cache, not measured.")
    if set(figures["status"]) - {"ok"}:
        statuses = ", ".join(f"{count:,} {status}" for status, count in figures["status"].items())
        unsent = " Those rejected or retried are not replayed." if figures["not_replayed"] else ""
        yield Line("recorded", f"{statuses}.{unsent}", "warn")


def _cache(figures: TraceFigures) -> str:
    ideal, recorded = figures["ideal_hit_ratio"], figures["recorded_hit_ratio"]
    text = "The ideal hit ratio is unknown" if ideal is None else f"The ideal hit ratio is {percent(ideal)}"
    text += "." if recorded is None else f"; as recorded it was {percent(recorded)}."
    if wanted := figures["cache"]["tokens_for_share_of_ideal"]["90%"]:
        per_token = figures["cache"]["bytes_per_token"]
        size = f" ({size_in_bytes(wanted * per_token)})" if per_token else ""
        text += f" A cache of {wanted:,} tokens{size} gets 90% of the ideal hits."
    if "lengths" in figures["content"]:
        text += " Lengths alone do not tell what the real prompts shared."
    return text


def _lengths(figures: TraceFigures) -> Table:
    rows: list[list[Cell]] = []
    for name, spread, unit_ns in (
        ("input tokens", figures["input_length"], None),
        ("output tokens", figures["output_length"], None),
        ("requests in a session", figures["turns"], None),
        ("think time", figures["think_ms"], MS),
        ("time between arrivals", figures["interarrival_ms"], MS),
    ):
        if spread:
            values = [spread["mean"], spread["min"], spread["p50"], spread["p90"], spread["p99"], spread["max"]]
            if unit_ns:
                rows.append([name, *(format_time(value * unit_ns) for value in values)])
            else:
                rows.append([name, values[0], *map(round, values[1:])])
    return Table(["", *_SPREAD], rows)


def _classes(name: str, totals: Sequence[Mapping[str, Any]]) -> Table:
    numbers = ("requests", "sessions", "requests_per_s", "input_tokens", "output_tokens")
    return Table(
        [name, "requests", "sessions", "requests/s", "tokens in", "tokens out", "ideal hits"],
        [[row["name"], *(row[key] for key in numbers), percent(row["ideal_hit_ratio"])] for row in totals[:_MOST_ROWS]],
        f"The {_MOST_ROWS} largest." if len(totals) > _MOST_ROWS else "",
    )


def short_count(tokens: int) -> str:
    """For a power of two."""
    step = min((tokens.bit_length() - 1) // 10, 3)
    return f"{tokens >> 10 * step}{['', 'K', 'M', 'G'][step]}"


def size_in_bytes(count: int) -> str:
    step = min((count.bit_length() - 1) // 10, 4)
    return f"{float(f'{count / 1024**step:.3g}'):,g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][step]}"


def tree_text(tree: list[TreeRow]) -> str:
    """One line for each request of a session."""
    lines = []
    for row in tree:
        rails = "│ " * min(row["depth"], _DEEPEST)
        notes = [f"{number(row['input_tokens'])} in, {number(row['output_tokens'])} out"]
        if len(row["parents"]) > 1:
            notes.append(f"joins {', '.join(f'#{parent}' for parent in row['parents'])}")
        if row["think_ns"]:
            notes.append(f"after {format_time(row['think_ns'])}")
        if row["status"] not in (None, "ok"):
            notes.append(row["status"])
        if row["text"] or row["role"] not in (None, "user"):
            notes.append(f"{row['role']}: {row['text']}" if row["text"] else str(row["role"]))
        marker = f"{rails[:-2]}├─●" if row["opens"] else f"{rails}●"
        lines.append(f"{row['arrival_ns'] / SECOND:10.3f} s  {marker} #{row['id']}  {'  '.join(notes)}")
    return "\n".join(map(printable, lines))
