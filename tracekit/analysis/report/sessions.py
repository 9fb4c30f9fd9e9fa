"""The sessions that the page can show, down to their chunks. sessions.js draws them from this data.

A page has room for some thousands of requests. It gives that room to whole sessions, those that matter first.
"""

from collections.abc import Sequence
from typing import Any

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.render.page import TIME_CHART, Chart, figure, label
from tracekit.analysis.render.view import counted
from tracekit.common.terminal import printable
from tracekit.common.units import MS, SECOND

_MOST_SESSIONS, _MOST_REQUESTS = 80, 6000
_LONGEST_SESSION = 1000  # requests; of a longer one, those nearest to the ones that matter are shown
_MOST_CHUNKS, _MOST_CHUNKS_WITH_TEXT = 120_000, 40_000
_CHUNKS_OF_A_LISTED_REQUEST = 1000
_TEXT_CHARS, _NAME_CHARS = 40, 100
_ROW_PIXELS = 11


def session_charts(
    measured: pl.DataFrame, chunks: pl.LazyFrame, listed: Sequence[int], range_s: list[float], *, with_text: bool
) -> tuple[list[Chart], dict[str, Any]]:
    """Three empty charts and their data. The `listed` requests are sure to be in it."""
    shown = chosen_requests(measured, listed)
    names = shown["session"].unique(maintain_order=True)
    caption = "Each row is a session, and each bar a request. Click one to see it below."
    if len(names) < (total := measured["session"].n_unique()):
        caption += (
            f" {len(names)} of {total:,} sessions: those of the listed requests, and others from all over the run."
        )
    if cut := shown.filter(pl.len().over("session") < pl.col("in_session"))["session"].n_unique():
        caption += f" Only a part is shown of {counted(cut, 'very long session')}."
    layout: dict[str, Any] = {"xaxis": {"range": range_s}, "meta": TIME_CHART, "height": 130 + _ROW_PIXELS * len(names)}
    charts = [
        Chart("Sessions", figure([{}], "run time, s", "", **layout), caption, wide=True),
        Chart("Session", figure([{}], "run time, s", "turn")),
        Chart("Request", figure([{}], "time since it was sent, ms", "chunks")),
    ]
    requests = _requests(shown).join(
        _chunks(shown, chunks, listed, with_text), on="id", how="left", maintain_order="left"
    )
    # As text, since JavaScript would round an id above 2**53.
    columns = requests.with_columns(pl.col("id").cast(pl.String)).to_dict(as_series=False)
    for name in ("status", "error_kind", "replica"):
        columns[name] = [value and printable(value[:_NAME_CHARS]) for value in columns[name]]
    if with_text:
        columns["text"] = [texts and [label(text or "") for text in texts] for texts in columns["text"]]
    sessions = [printable(str(name)[:_NAME_CHARS]) for name in names]
    return charts, {"requests": columns, "sessions": sessions, "first": str(listed[0] if listed else shown["id"][0])}


def chosen_requests(measured: pl.DataFrame, listed: Sequence[int]) -> pl.DataFrame:
    """By session, in the order in which the sessions began."""
    rows = measured.sort("due_ns", "id").with_columns(
        is_listed=pl.col("id").is_in(listed),
        place=pl.int_range(pl.len()).over("session"),
        in_session=pl.len().over("session"),
    )
    sessions = rows.group_by("session", maintain_order=True).agg(
        pl.col("is_listed").any(), size=pl.len().clip(0, _LONGEST_SESSION), began=pl.first("due_ns")
    )
    needed, others = sessions.filter("is_listed"), sessions.filter(~pl.col("is_listed"))
    room = _MOST_REQUESTS - int(needed["size"].sum())
    count = min(
        _MOST_SESSIONS - needed.height, room * others.height // max(int(others["size"].sum()), 1), others.height
    )
    spread = others[[at * others.height // count for at in range(count)]] if count > 0 else others.clear()
    kept = pl.concat([needed, spread.filter(pl.col("size").cum_sum() <= room)]).select("session", "began")

    listed_place = pl.when("is_listed").then("place")
    distances = ((pl.col("place") - near).abs() for near in (listed_place.forward_fill(), listed_place.backward_fill()))
    nearness = pl.coalesce(pl.min_horizontal(distances), "place").rank("ordinal").over("session")
    rows = rows.join(kept, on="session", nulls_equal=True, maintain_order="left").filter(nearness <= _LONGEST_SESSION)
    return rows.sort("began", "session", "place")


def _requests(shown: pl.DataFrame) -> pl.DataFrame:
    def seconds(*columns: str) -> pl.Expr:
        return (pl.coalesce(columns) / SECOND).round(4)

    latencies = (metrics.ttft_ms(), metrics.tpot_ms(), metrics.e2e_ms())
    return shown.select(
        *("id", "turn", "status", "error_kind", "replica", "input_tokens", "cached_tokens", "output_tokens"),
        *(latency.round(1) for latency in latencies),
        session=pl.col("session").rle_id(),
        due=seconds("due_ns"),
        sent=seconds("sent_ns", "end_ns"),
        first=seconds("first_token_ns", "end_ns"),
        end=seconds("end_ns"),
    )


def _chunks(shown: pl.DataFrame, chunks: pl.LazyFrame, listed: Sequence[int], with_text: bool) -> pl.DataFrame:
    """Lists, by request. A long reply is thinned evenly, but keeps its last chunks and its longest gap."""
    each = max((_MOST_CHUNKS_WITH_TEXT if with_text else _MOST_CHUNKS) // shown.height, 4)
    room = pl.when(pl.col("id").is_in(listed)).then(max(each, _CHUNKS_OF_A_LISTED_REQUEST)).otherwise(each)
    requests = shown.lazy().select("id", "sent_ns", room=room)
    own = chunks.join(requests, on="id")
    sizes = own.group_by("id").agg(chunk_count=pl.max("seq") + 1, longest_ns=pl.max("gap_ns"))
    own = own.join(sizes.collect(engine="streaming").lazy(), on="id")
    seq, count = pl.col("seq"), pl.col("chunk_count")
    is_spaced = (seq % (count // pl.col("room") + 1) == 0) | (seq >= count - 3)
    is_longest = pl.col("gap_ns") == pl.col("longest_ns")
    texts = [pl.col("text").str.head(_TEXT_CHARS)] if with_text else []
    at = ((pl.col("at_ns") - pl.col("sent_ns")) / MS).round(1)
    kept = own.filter(is_spaced | is_longest).select("id", "seq", "kind", count, *texts, at=at, is_spaced=is_spaced)
    rows = kept.collect(engine="streaming").sort("id", "seq")
    rows = rows.filter(pl.col("is_spaced") | ((~pl.col("is_spaced")).cum_sum().over("id") == 1))  # gaps can tie
    return rows.group_by("id").agg("seq", "at", "kind", *["text"] * with_text, pl.first("chunk_count"))
