"""WEKA's traces of coding agents: one session to a file, with its sub-agents nested in it."""

from typing import Annotated, Any

import msgspec
import polars as pl

from tracekit.common.jsonio import Json, storable
from tracekit.common.limits import MAX_TIME_NS, MAX_TOKENS
from tracekit.common.units import MS, SECOND
from tracekit.formats.ingest.hash_ids import with_blocks
from tracekit.formats.ingest.source import Seconds, Source, Tokens
from tracekit.trace.validate import DTYPES

_COLUMNS = ("id", "arrival_ns", "group", "parents", "think_ns", "model", "input_tokens", "output_tokens", "duration_ns")


class _Request(msgspec.Struct):
    t: Seconds
    input_tokens: Tokens = msgspec.field(name="in")
    out: Tokens | None = None
    model: str | None = None
    hash_ids: list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]] = []
    api_time: Seconds | None = None
    think_time: Seconds | None = None


class _SubAgent(msgspec.Struct):
    t: Seconds  # its end, although the format's own description says otherwise
    requests: list[dict[str, Any]]
    duration_ms: Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME_NS / MS)] | None = None
    subagent_type: str | None = None


class _Session(msgspec.Struct):
    requests: list[dict[str, Any]]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    id: str = "session"
    hash_id_scope: str = "local"


def recognises(source: Source) -> bool:
    return {"requests", "block_size"} <= source.first.keys()


def read(source: Source) -> pl.DataFrame:
    frames: list[pl.DataFrame] = []
    for at, record in source.records():
        session = source.convert(record, _Session, at)
        rows: list[Json] = []
        _add_agent(source, at, session.requests, rows, start_ns=0, group="main", parents=[])
        if not rows:
            continue
        first_id = sum(frame.height for frame in frames)
        frame = pl.DataFrame(rows, {**{name: DTYPES[name] for name in _COLUMNS}, "hash_ids": pl.List(pl.Int64)})
        frame = frame.sort("arrival_ns", "id").with_columns(
            pl.col("id", "parents") + first_id,
            at=at,
            session=pl.lit(storable(session.id)),
            status=pl.lit(None, pl.String),
        )
        scope = "weka" if session.hash_id_scope == "global" else None
        frames.append(with_blocks(source, frame, session.block_size, scope).drop("at"))
    if not frames:
        raise source.error("has no requests.")
    return pl.concat(frames).sort("arrival_ns", "id")


def _add_agent(
    source: Source, at: int, entries: list[Json], rows: list[Json], *, start_ns: int, group: str, parents: list[Json]
) -> list[Json]:
    """Add an agent's requests to `rows`, and return those that whatever follows it must wait for."""
    own: list[Json] = []
    sub_agents: list[Json] = []  # the last requests of those that nothing has waited for yet
    for entry in entries:
        if "requests" in entry:
            agent = source.convert(entry, _SubAgent, at)
            began_ns = max(start_ns + round(agent.t * SECOND - (agent.duration_ms or 0) * MS), start_ns)
            spawner = [row for row in own if row["arrival_ns"] <= began_ns][-1:] or parents
            name = storable(agent.subagent_type or "subagent")
            ends = _add_agent(source, at, agent.requests, rows, start_ns=began_ns, group=name, parents=spawner)
            sub_agents += ends
            continue
        request = source.convert(entry, _Request, at)
        arrival_ns = start_ns + round(request.t * SECOND)
        joined = [row for row in sub_agents if row["arrival_ns"] <= arrival_ns]
        sub_agents = [row for row in sub_agents if row["arrival_ns"] > arrival_ns]
        waits_for = [*(own[-1:] or parents), *joined]
        row = {
            "id": len(rows),
            "arrival_ns": arrival_ns,
            "group": group,
            "parents": [parent["id"] for parent in waits_for],
            "think_ns": _think_ns(arrival_ns, waits_for, request.think_time if own and not joined else None),
            "model": request.model and storable(request.model),
            "input_tokens": request.input_tokens,
            "output_tokens": request.out,
            "duration_ns": None if request.api_time is None else round(request.api_time * SECOND),
            "hash_ids": request.hash_ids,
        }
        rows.append(row)
        own.append(row)
    return own[-1:] + sub_agents


def _think_ns(arrival_ns: int, parents: list[Json], stated: float | None) -> int | None:
    """After sub-agents the stated think time is of no use, since it includes the wait for them."""
    if stated is not None:
        return round(stated * SECOND)
    if not parents or any(parent["duration_ns"] is None for parent in parents):
        return None
    ready_ns: int = max(parent["arrival_ns"] + parent["duration_ns"] for parent in parents)
    return max(arrival_ns - ready_ns, 0)
