"""Sessions as rows of requests, and the chunks of each request for when it is clicked."""

from typing import Any

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.render.page import COLORS, Chart, figure, label
from tracekit.analysis.render.view import moment
from tracekit.common.terminal import printable
from tracekit.common.units import MS, SECOND
from tracekit.wire.reply import OUTPUT_KINDS

_MOST_SESSIONS, _WORST_SESSIONS, _MOST_REQUESTS, _MOST_LANES = 60, 10, 2000, 8
_MOST_CHUNKS, _MOST_CHUNKS_WITH_TEXT = 150_000, 60_000
_TEXT_CHARS, _NAME_CHARS = 40, 28
_PHASES = (
    ("before sending", "due_ns", "sent", "#cbd5e1"),
    ("before first token", "sent", "first", COLORS[1]),
    ("output", "first", "end_ns", COLORS[0]),
)


def timeline(requests: pl.DataFrame, chunks: pl.LazyFrame, *, with_text: bool) -> tuple[list[Chart], dict[str, Any]]:
    """Two charts, and the data with which timeline.js fills the second."""
    shown = _chosen(requests).with_columns(
        sent=pl.coalesce("sent_ns", "end_ns"), first=pl.coalesce("first_token_ns", "end_ns")
    )
    # Sessions that would be slivers on the run's time axis each start from their own zero.
    brief = (pl.col("end_ns") - pl.col("began")).max() < 0.1 * (pl.col("end_ns").max() - pl.col("began").min())
    aligned = shown.select(brief).item()
    shown = shown.with_columns(row=_rows(shown), place=pl.int_range(pl.len()), zero="began" if aligned else 0)
    ok, not_ok = shown.filter(metrics.is_ok()), shown.filter(~metrics.is_ok())
    bars = [_bars(ok, *phase) for phase in _PHASES] + [_bars(not_ok, "not ok", "due_ns", "end_ns", COLORS[4])]
    # A request can be far narrower than a pixel, so each has a mark to see and to click.
    marks: dict[str, Any] = {
        "type": "scatter",
        "mode": "markers",
        "x": (shown["due_ns"] - shown["zero"]) / SECOND,
        "y": shown["row"],
        "name": "due",
    }
    colors = [COLORS[7] if status == "ok" else COLORS[4] for status in shown["status"]]
    marks |= {"marker": {"symbol": "line-ns-open", "size": 7, "color": colors}, "showlegend": False}
    firsts = shown.unique("session", keep="first", maintain_order=True)
    names = [
        label(str(name)[:_NAME_CHARS] + (f" at {moment(began / SECOND)}" if aligned else ""))
        for name, began in firsts.select("session", "began").rows()
    ]
    count = shown.select(pl.col("row").max() + 1).item()
    rows = {"tickvals": firsts["row"], "ticktext": names, "range": [count, -1], "zeroline": False}
    layout = {"barmode": "overlay", "height": min(110 + 12 * count, 1400), "yaxis": rows | {"tickfont": {"size": 9}}}
    total = requests["session"].n_unique()
    caption = "Drag to zoom, and click a request to see its chunks."
    if shown.height < requests.height:
        caption += f" {len(names)} of {total:,} sessions: the slowest, and others from all over the run."
    data = [*bars, marks | _pointing_to(shown)]
    charts = [
        Chart(
            "Sessions",
            figure(data, "time in the session, s" if aligned else "run time, s", "", **layout),
            caption,
            wide=True,
        ),
        Chart("Request", figure([{}], "time since it was sent, ms", "output chunks", showlegend=True), wide=True),
    ]
    slowest = shown.select(metrics.e2e_ms().fill_null(0).arg_max()).item()
    return charts, {"requests": _details(shown, chunks, with_text), "slowest": slowest}


def _chosen(requests: pl.DataFrame) -> pl.DataFrame:
    wait = pl.coalesce("first_token_ns", "end_ns") - pl.col("due_ns")
    sessions = requests.group_by("session").agg(began=pl.col("due_ns").min(), wait=wait.max(), ok=metrics.is_ok().all())
    sessions = sessions.sort("began", "session")
    if sessions.height > _MOST_SESSIONS:
        worst = [
            sessions.top_k(_WORST_SESSIONS // 2, by="wait"),
            sessions.filter(~pl.col("ok")).head(_WORST_SESSIONS // 2),
        ]
        spread = sessions.gather_every(-(-sessions.height // (_MOST_SESSIONS - _WORST_SESSIONS)))
        sessions = pl.concat([*worst, spread]).unique("session")
    rows = requests.join(sessions.select("session", "began"), on="session", nulls_equal=True)
    rows = rows.sort("began", "session", "due_ns")
    return rows.filter(pl.int_range(pl.len()).over("session") < _MOST_REQUESTS // sessions.height)


def _rows(shown: pl.DataFrame) -> pl.Series:
    """A row for each session, and more where its requests overlap."""
    rows, top = [], 0
    for session in shown.partition_by("session"):
        free_at: list[int] = []
        for due, end in session.select("due_ns", "end_ns").rows():
            if len(free_at) < _MOST_LANES and all(at > due for at in free_at):
                free_at.append(due)
            lane = free_at.index(min(free_at))
            free_at[lane] = end
            rows.append(top + lane)
        top += len(free_at)
    return pl.Series(rows)


def _pointing_to(rows: pl.DataFrame) -> dict[str, Any]:
    return {
        "customdata": rows["place"],
        "hovertext": [f"request {id}, turn {turn}" for id, turn in rows.select("id", "turn").rows()],
        "hoverinfo": "text",
    }


def _bars(rows: pl.DataFrame, name: str, start: str, end: str, color: str) -> dict[str, Any]:
    place = {
        "base": (rows[start] - rows["zero"]) / SECOND,
        "x": (rows[end] - rows[start]) / SECOND,
        "y": rows["row"],
        "width": 0.7,
    }
    return {"type": "bar", "orientation": "h", "name": name, "marker": {"color": color}} | place | _pointing_to(rows)


def _details(shown: pl.DataFrame, chunks: pl.LazyFrame, with_text: bool) -> list[dict[str, Any]]:
    """Long replies are thinned evenly, but keep their longest gaps."""
    each = (_MOST_CHUNKS_WITH_TEXT if with_text else _MOST_CHUNKS) // shown.height
    texts = [pl.col("text").str.head(_TEXT_CHARS)] if with_text else []
    rows = chunks.filter(pl.col("id").is_in(shown["id"].implode())).select(
        "id", "seq", "at_ns", "gap_ns", "kind", *texts
    )
    count, place = pl.len().over("id"), pl.int_range(pl.len()).over("id")
    longest = pl.col("gap_ns").rank("ordinal", descending=True).over("id") <= 3
    kept = (place % ((count - 1) // each + 1) == 0) | (place >= count - 3) | longest
    by_request = (
        rows.collect(engine="streaming")
        .sort("id", "seq")
        .with_columns(so_far=pl.col("kind").is_in(OUTPUT_KINDS).cum_sum().over("id"), count=count)
        .filter(kept)
        .partition_by("id", as_dict=True)
    )
    details = []
    for request in shown.with_columns(metrics.ttft_ms(), metrics.tpot_ms(), metrics.e2e_ms()).iter_rows(named=True):
        own = by_request.get((request["id"],), pl.DataFrame())
        details.append(
            {"title": f"Request {request['id']}", "about": _about(request, own), "series": _series(request, own)}
        )
    return details


def _about(request: dict[str, Any], chunks: pl.DataFrame) -> str:
    forms = {
        "turn": "turn {}",
        "status": "{}",
        "error_kind": "{}",
        "input_tokens": "{:,} tokens in",
        "cached_tokens": "{:,} cached",
        "output_tokens": "{:,} out",
        "ttft_ms": "TTFT {:,.1f} ms",
        "tpot_ms": "TPOT {:,.2f} ms",
        "e2e_ms": "E2E {:,.1f} ms",
    }
    facts = ", ".join(form.format(request[name]) for name, form in forms.items() if request[name] is not None)
    thinned = chunks.height and chunks.height < chunks["count"][0]
    more = f" {chunks.height:,} of its {chunks['count'][0]:,} chunks are drawn." if thinned else ""
    return printable(f"Session {str(request['session'])[:100]}, {facts}.{more}")


def _series(request: dict[str, Any], chunks: pl.DataFrame) -> list[dict[str, Any]]:
    if chunks.is_empty():
        return []
    return [
        {"name": label(kind), "x": ((rows["at_ns"] - request["sent"]) / MS).round(3), "y": rows["so_far"]}
        | ({"text": [label(text or "") for text in rows["text"]]} if "text" in rows.columns else {})
        for (kind,), rows in chunks.partition_by("kind", as_dict=True).items()
    ]
