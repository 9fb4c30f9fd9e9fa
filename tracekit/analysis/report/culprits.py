"""The page's way from the verdict to a request: the causes of lost time, and the requests that lost most."""

from collections.abc import Iterator

import polars as pl

from tracekit.analysis import metrics
from tracekit.analysis.explain.view import cause_list
from tracekit.analysis.render.view import Cell, Table, clock_time
from tracekit.analysis.report.figures import ReportFigures
from tracekit.common.units import SECOND

_SLOWEST, _FAILED = 10, 3
_LEAST_SHARE = 0.03  # of the lost time, for a cause to be worth a row
_SESSION_CHARS = 40


def listed_requests(measured: pl.DataFrame, figures: ReportFigures) -> pl.DataFrame:
    """Those that lost most, or with no culprit those that waited longest for a token. Then the first that failed."""
    slowest = figures["why_slow"]["slowest"][:_SLOWEST]
    ids = [request["id"] for request in slowest]
    if not ids:
        wait = pl.coalesce("first_token_ns", "end_ns") - pl.col("due_ns")
        ids = measured.filter(metrics.is_ok()).top_k(_SLOWEST, by=wait).sort(wait, descending=True)["id"].to_list()
    ids += measured.filter(pl.col("status") == "failed").sort("due_ns")["id"].head(_FAILED).to_list()
    order = pl.DataFrame({"id": list(dict.fromkeys(ids))}, {"id": pl.Int64})
    causes = {request["id"]: cause_list(request["causes"]) for request in slowest}
    why = pl.col("id").replace_strict(causes, default=None, return_dtype=pl.String)
    return order.join(measured, on="id", maintain_order="left").with_columns(why=pl.coalesce("error_kind", why))


def named_requests(figures: ReportFigures) -> list[int]:
    """The requests that a cause blames."""
    return [cause["request"] for cause in figures["why_slow"]["causes"] if cause["request"] is not None]


def culprit_tables(listed: pl.DataFrame, figures: ReportFigures, start_unix_ns: int) -> Iterator[Table]:
    causes = [cause for cause in figures["why_slow"]["causes"] if cause["share"] >= _LEAST_SHARE]
    if causes:
        rows = [
            [cause["cause"], f"{cause['share']:.0%} was spent {cause['words']}. {cause['remedy']}"] for cause in causes
        ]
        links = [_link(cause["request"]) for cause in causes]
        caption = "Shares of the time that the slowest tenth of the requests lost."
        yield Table(["Cause", "lost time, and the usual remedy"], rows, caption, links=links)
    if listed.height:
        yield _request_table(listed, figures, start_unix_ns)


def _request_table(listed: pl.DataFrame, figures: ReportFigures, start_unix_ns: int) -> Table:
    due_s = pl.col("due_ns") / SECOND
    columns: dict[str, list[Cell]] = {
        "Slowest requests": [f"request {id_}" for id_ in listed["id"]],
        "session": listed["session"].str.head(_SESSION_CHARS).to_list(),
        "due, s": listed.select(due_s).to_series().to_list(),
        "UTC": [clock_time(start_unix_ns + ns) if start_unix_ns else None for ns in listed["due_ns"]],
        "tokens in": listed["input_tokens"].to_list(),
        "TTFT, ms": listed.select(metrics.ttft_ms()).to_series().to_list(),
        "E2E, ms": listed.select(metrics.e2e_ms()).to_series().to_list(),
        "why": listed["why"].to_list(),
    }
    known = {heading: cells for heading, cells in columns.items() if any(cell is not None for cell in cells)}
    caption = "Click one to see its session and its chunks."
    if not figures["why_slow"]["slowest"]:
        caption = f"By their wait for a first token. {figures['why_slow']['words']} {caption}"
    return Table(list(known), list(zip(*known.values(), strict=True)), caption, links=list(map(_link, listed["id"])))


def _link(request: int | None) -> str | None:
    return None if request is None else f"#request-{request}"
