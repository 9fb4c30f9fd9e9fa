"""Validates and describes a trace."""

from typing import overload

import polars as pl

from tracekit.analysis.inspect.charts import workload_charts
from tracekit.analysis.inspect.kv_size import kv_bytes_per_token
from tracekit.analysis.inspect.view import workload_view
from tracekit.analysis.render.page import claim_page, write_page
from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.content.describe.figures import SessionTree, TraceFigures
from tracekit.content.describe.stats import describe
from tracekit.content.describe.tree import session_tree
from tracekit.trace.read import Trace, TraceSource


@overload
def inspect(
    trace: TraceSource, *, kv_shape: StrPath | None = None, html: StrPath | None = None, force: bool = False
) -> TraceFigures: ...
@overload
def inspect(trace: TraceSource, *, session: str, html: StrPath | None = None) -> SessionTree: ...
def inspect(
    trace: TraceSource,
    *,
    session: str | None = None,
    kv_shape: StrPath | None = None,
    html: StrPath | None = None,
    force: bool = False,
) -> TraceFigures | SessionTree:
    """The trace's figures, as `--json` prints them; with `session`, that session's requests in the order of a tree."""
    if session is not None:
        if html is not None:
            raise InputError("--html shows the whole trace. Leave out either it or --session.")
        return {"session": session, "tree": session_tree(Trace(trace), str(session))}
    bytes_per_token = None if kv_shape is None else kv_bytes_per_token(kv_shape)
    with claim_page(html, force=force, inputs=[] if isinstance(trace, pl.DataFrame) else [trace]) as page:
        figures, requests = describe(Trace(trace))
        figures["cache"]["bytes_per_token"] = bytes_per_token
        if page:
            write_page(page, workload_view(figures, sketch=False), workload_charts(figures, requests))
    return figures
