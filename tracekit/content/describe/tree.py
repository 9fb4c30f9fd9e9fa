"""One session as a tree. A conversation runs straight down, and only branches and sub-agents go a level deeper."""

from collections import defaultdict
from typing import Any, cast

import polars as pl

from tracekit.common.errors import InputError
from tracekit.common.jsonio import Json, loads, storable
from tracekit.content.describe.figures import TreeRow
from tracekit.trace.read import Trace
from tracekit.wire.apis.base import text_of

_SHOWN = ("id", "arrival_ns", "parents", "base", "think_ns", "input_tokens", "output_tokens", "model", "status")
_PREVIEW_CHARS = 60


def session_tree(trace: Trace, session: str) -> list[TreeRow]:
    """The session's requests in reading order, each with its `depth`. `opens` is true for the first of a branch."""
    rows = pl.concat([rows.filter(pl.col("session") == storable(session)) for rows in trace.batches()])
    if rows.is_empty():
        some = ", ".join(map(repr, trace.rows(0, min(len(trace), 1000))["session"].unique(maintain_order=True)[:5]))
        raise InputError(f"--session: {trace.name} has no session {session!r}. Its first are {some}.")
    children: defaultdict[int | None, list[Json]] = defaultdict(list)
    seen: set[int] = set()
    for row in rows.select(*_SHOWN, last=pl.col("added").list.last()).iter_rows(named=True):
        children[next((above for above in (row["base"], *row["parents"]) if above in seen), None)].append(row)
        seen.add(row["id"])
    tree: list[Json] = []
    pending = [(row, 0, False) for row in reversed(children[None])]
    while pending:
        row, depth, opens = pending.pop()
        tree.append({name: row[name] for name in _SHOWN} | {"depth": depth, "opens": opens} | _preview(row["last"]))
        below = children[row["id"]]
        # The conversation goes on in the last request that builds on this one, or else in an only child.
        heirs = [child for child in below if child["base"] == row["id"]][-1:] or (below if len(below) == 1 else [])
        pending += [(child, depth, False) for child in heirs]
        pending += [(child, depth + 1, True) for child in reversed(below) if child not in heirs]
    return cast(list[TreeRow], tree)


def _preview(message: Any) -> Json:
    """The role of a request's last message, and how its text begins."""
    text = " ".join(text_of(loads(message["json"])).split()) if message and message["json"] else None
    if text and len(text) > _PREVIEW_CHARS:
        text = text[: _PREVIEW_CHARS - 1] + "…"
    return {"role": message and message["role"], "text": text and storable(text)}
