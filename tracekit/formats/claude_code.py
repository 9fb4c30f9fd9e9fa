"""Claude Code's session files. A reply is logged once for each of its blocks, among lines of bookkeeping."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

import msgspec
import polars as pl

from tracekit.common.jsonio import Json
from tracekit.formats.ingest.agents import AgentCall, agent_trace
from tracekit.formats.ingest.calls import unix_ns
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.usage import logged_counts

_NOT_FROM_A_MODEL = "<synthetic>"  # the tool's own messages, such as an API error


class _Message(msgspec.Struct):
    id: str | None = None
    model: str | None = None
    usage: Json | None = None


class _Line(msgspec.Struct, rename="camel"):
    uuid: str
    timestamp: datetime
    session_id: str = "session"
    parent_uuid: str | None = None
    is_sidechain: bool = False
    agent_id: str | None = None
    message: _Message | None = None


class _Earlier(NamedTuple):
    """What a line tells the lines that follow from it."""

    at_ns: int
    first_uuid: str  # of its chain, which names a sub-agent that has no id


def recognises(source: Source) -> bool:
    return any({"sessionId", "parentUuid", "uuid"} <= record.keys() for record in source.sample)


def read(source: Source) -> pl.DataFrame:
    return agent_trace(source, _calls(source), "messages")


def _calls(source: Source) -> Iterable[AgentCall]:
    calls: dict[str, AgentCall] = {}  # by the reply's id, since a resumed session's file repeats the earlier ones
    lines: dict[str | None, _Earlier] = {}
    for at, record in source.records():
        if not {"uuid", "timestamp", "type"} <= record.keys() or record["uuid"] in lines:
            continue
        is_reply = record["type"] == "assistant"  # another line's message can be anything
        line: _Line = source.convert(record if is_reply else record | {"message": None}, _Line, at)
        at_ns = unix_ns(line.timestamp)
        before = lines.get(line.parent_uuid, _Earlier(at_ns, line.uuid))
        lines[line.uuid] = _Earlier(at_ns, before.first_uuid)
        message = line.message or _Message()
        counts = logged_counts(message.usage)
        if not counts.input or message.model == _NOT_FROM_A_MODEL:
            continue
        agent = (line.agent_id or before.first_uuid) if line.is_sidechain else None
        session, lead = (f"{line.session_id}/{agent}", line.session_id) if agent else (line.session_id, None)
        # A request goes out when the line before its reply is written.
        call = calls.setdefault(message.id or line.uuid, AgentCall(at, session, lead, message.model, before.at_ns, 0))
        call.end_ns, call.counts = at_ns, counts
    return calls.values()
