"""Codex's rollout files: the items of a conversation as they came, and the token counts after each reply."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
import polars as pl

from tracekit.common.jsonio import Json
from tracekit.formats.ingest.agents import AgentCall, agent_trace
from tracekit.formats.ingest.calls import unix_ns
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.usage import logged_counts
from tracekit.wire.apis import APIS
from tracekit.wire.reply import string

_API = APIS["responses"]


class _Counts(msgspec.Struct):
    last_token_usage: Json
    total_token_usage: dict[str, Any] = {}


class _Line(msgspec.Struct):
    timestamp: datetime
    type: str
    payload: Json


def recognises(source: Source) -> bool:
    return source.first.get("type") == "session_meta" and isinstance(source.first.get("payload"), dict)


def read(source: Source) -> pl.DataFrame:
    return agent_trace(source, _calls(source), _API.name)


def _calls(source: Source) -> Iterator[AgentCall]:
    session, lead, model = "session", None, None
    counted: dict[str, set[str]] = {}  # by session, the running totals so far
    origin = None  # a fork's file opens with a copy of that session
    asked_ns: int | None = None
    call: AgentCall | None = None
    for at, record in source.records():
        if "payload" not in record:
            continue
        line: _Line = source.convert(record, _Line, at)
        payload, at_ns = line.payload, unix_ns(line.timestamp)
        if line.type == "session_meta" and (origin is None or payload.get("id") != origin):
            session, lead, origin = string(payload.get("id")) or f"#{at}", _lead(payload), payload.get("forked_from_id")
            counted.setdefault(session, set()).update(counted.get(string(origin), ()))
            asked_ns, call = at_ns, None
        elif line.type == "turn_context":
            model = string(payload.get("model")) or model
        elif line.type == "response_item" and _API.role(payload) != "assistant":
            asked_ns = at_ns
        elif line.type == "response_item":
            call = call or AgentCall(at, session, lead, model, asked_ns or at_ns, at_ns)
            call.end_ns = at_ns
        elif payload.get("type") == "turn_aborted":
            call = None
        elif payload.get("type") == "token_count" and payload.get("info"):
            counts: _Counts = source.convert(payload["info"], _Counts, at)
            totals = repr(counts.total_token_usage or at)
            if totals in counted.setdefault(session, set()):  # the event also comes when only a rate limit changes
                call = None if origin else call
                continue
            counted[session].add(totals)
            call = call or AgentCall(at, session, lead, model, asked_ns or at_ns, at_ns)
            call.counts = logged_counts(counts.last_token_usage)
            yield call
            asked_ns, call = max(asked_ns or 0, call.end_ns), None


def _lead(meta: Json) -> str | None:
    """The session that spawned this one."""
    found: Any = meta
    for name in ("source", "subagent", "thread_spawn"):
        found = found.get(name) if isinstance(found, dict) else None
    return string((found if isinstance(found, dict) else meta).get("parent_thread_id")) or None
