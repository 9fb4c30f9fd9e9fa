"""Turns a group's steps, once they have arrival times, into rows of a trace."""

import numpy as np
import polars as pl

from tracekit.trace.history import added_column
from tracekit.trace.ids import Ints, key_of, mix
from tracekit.trace.nested import nest
from tracekit.workloads.retrieval import with_retrieval
from tracekit.workloads.sessions import IS_FIRST, IS_LAST, PROMPT, Sessions
from tracekit.workloads.spec import Group

_ROLE = pl.Enum(["system", "user", "assistant", "tool"])


def rows_of(group: Group, sessions: Sessions, key: int) -> pl.DataFrame:
    steps = sessions.steps.with_row_index("row").with_columns(base=pl.when(~IS_FIRST).then(pl.col("id").shift()))
    waits = group.pattern == "sequential"
    rows = steps.select(
        "id",
        "arrival_ns",
        "model",
        "base",
        session=pl.lit(f"{group.name}-") + (pl.col("session").rank("dense") - 1).cast(pl.String),
        group=pl.lit(group.name),
        parents=_parents(steps) if waits else pl.lit([], pl.List(pl.Int64)),
        think_ns=pl.when(waits & ~IS_FIRST).then("pause_ns").when(waits & pl.col("caller").is_not_null()).then(0),
        input_tokens=PROMPT,
        output_tokens="output",
    )
    rows = rows.with_columns(
        _added(steps, sessions.prefixes, key, echoes=group.echoes_replies), api=pl.lit(None, pl.String)
    )
    return with_retrieval(group.retrieval, rows, steps, key) if group.retrieval else rows


def _parents(steps: pl.DataFrame) -> pl.Series:
    """The step before, or a sub-agent's caller; then the last step of each sub-agent that the step before started."""
    first = steps.select("row", parent=pl.coalesce("base", "caller")).drop_nulls()
    joins = steps.filter(IS_LAST).select(base="caller", parent="id").join(steps.select("row", "base"), on="base")
    edges = pl.concat([first, joins.select(first.columns)]).sort("row", "parent")
    return nest(np.bincount(edges["row"], minlength=steps.height), edges["parent"])


def _added(steps: pl.DataFrame, prefixes: pl.DataFrame, key: int, *, echoes: bool) -> pl.Series:
    """One block to a message: the prefixes or the reply before, and then the step's own message."""
    ids = steps["id"].to_numpy()
    prefixes = prefixes.join(steps.filter(IS_FIRST).select("thread", "row"), on="thread", maintain_order="left")
    shared = np.bincount(prefixes["row"], prefixes["tokens"], steps.height).astype(np.int64)
    replies = steps.select(
        "row",
        role=pl.lit("assistant", _ROLE),
        block=mix(ids, key_of(f"{key} replies")),
        tokens=pl.col("kept").shift(),
        reply_to=pl.when(echoes & (pl.col("kept") == pl.col("output")).shift()).then("base"),
    ).filter(steps["base"].is_not_null())
    history = _history(steps, shared, key)
    given = shared + np.bincount(history["row"], history["tokens"], steps.height).astype(np.int64)
    own = steps.select(
        "row",
        role=pl.when(pl.col("is_tool") & ~IS_FIRST).then(pl.lit("tool", _ROLE)).otherwise(pl.lit("user", _ROLE)),
        block=mix(ids, key_of(f"{key} messages")),
        tokens=pl.when(IS_FIRST).then(pl.col("opening") - given).otherwise("message"),
    )
    messages = pl.concat([prefixes.cast({"role": _ROLE}).drop("thread"), history, replies, own], how="diagonal")
    messages = messages.sort("row", maintain_order=True)
    return added_column(
        messages_per_row=np.bincount(messages["row"], minlength=steps.height),
        roles=_ROLE.categories.to_list(),
        role_of_message=messages["role"].to_physical().to_numpy(),
        blocks_per_message=np.ones(messages.height, np.int64),
        block_ids=messages["block"].to_numpy(),
        block_tokens=messages["tokens"].to_numpy(),
        reply_to=messages["reply_to"],
    )


def _history(steps: pl.DataFrame, shared: Ints, key: int) -> pl.DataFrame:
    """Two messages for the turns that a thread had before the trace began: the last reply, and all before it."""
    reply = pl.col("reply_before") if "reply_before" in steps.columns else pl.lit(None, pl.Int64)
    lengths = {"user": pl.col("opening") - shared - reply - pl.col("message"), "assistant": reply}
    messages = [
        steps.select(
            "row",
            role=pl.lit(role, _ROLE),
            block=mix(steps["id"].to_numpy(), key_of(f"{key} earlier {role}")),
            tokens=tokens,
        ).filter(steps.select(IS_FIRST & reply.is_not_null()).to_series())
        for role, tokens in lengths.items()
    ]
    return pl.concat(messages)
