"""Langfuse's traces and observations. The calls are those of type GENERATION."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import polars as pl

from tracekit.common.jsonio import Json
from tracekit.common.units import SECOND
from tracekit.formats.ingest.calls import linked, parsed, unix_ns
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.spans import call_of, first_of
from tracekit.formats.ingest.usage import logged_counts
from tracekit.link.linker import Call
from tracekit.wire.reply import string
from tracekit.wire.tokens import TokenCounts


def recognises(source: Source) -> bool:
    first = next((found for record in source.sample for found in _observations(record)), {})
    return {"traceId", "type", "startTime"} <= first.keys()


def read(source: Source) -> pl.DataFrame:
    return linked(source, _calls(source))


def _observations(record: Json) -> Iterator[Json]:
    """A record is a trace with its observations, or one observation. Exports to a bucket have snake_case names."""
    trace = record["trace"] if isinstance(record.get("trace"), dict) else record
    listed = record.get("observations") or trace.get("observations")
    for found in listed if isinstance(listed, list) else [record]:
        if isinstance(found, dict):
            named = {re.sub("_(.)", lambda after: after[1].upper(), name): value for name, value in found.items()}
            yield named | {"sessionId": named.get("sessionId") or trace.get("sessionId")}


def _calls(source: Source) -> Iterator[Call]:
    seen = set()
    for at, record in source.records():
        for observation in _observations(record):
            name = observation.get("traceId"), observation.get("id")
            if observation.get("type") != "GENERATION":
                source.count("spans that are not LLM calls, left out")
            elif name[1] and str(name) in seen:
                source.count("repeated rows, left out")
            else:
                seen.add(str(name))
                yield _call(source, at, observation)


def _call(source: Source, at: int, observation: Json) -> Call:
    def moment(name: str) -> int | None:
        return unix_ns(source.convert(observation[name], datetime, at)) if observation.get(name) else None

    start_ns, first_ns = moment("startTime"), moment("completionStartTime")
    if start_ns is None:
        raise source.error("has an observation with no start time.", at)
    parameters = _object(observation.get("modelParameters"))
    messages, tools = _prompt(observation.get("input"))
    reply = parsed(observation.get("output"))
    attributes = {
        **{f"gen_ai.request.{name}": value for name, value in parameters.items()},
        **_counts(observation),
        "gen_ai.request.model": first_of(observation, "model", "providedModelName"),
        "gen_ai.input.messages": messages,
        "gen_ai.tool.definitions": tools,
        "gen_ai.output.messages": [_message(reply)] if isinstance(reply, dict) and "role" in reply else None,
        "gen_ai.output.text": observation.get("output"),
        "gen_ai.conversation.id": observation["sessionId"],
        "gen_ai.response.time_to_first_chunk": (first_ns - start_ns) / SECOND
        if first_ns and first_ns > start_ns
        else None,
    }
    trace, failed = string(observation.get("traceId")) or None, observation.get("level") == "ERROR"
    return call_of(source, at, attributes, (start_ns, moment("endTime")), trace=trace, failed=failed)


def _counts(observation: Json) -> Json:
    totals = {"input": observation.get("inputUsage"), "output": observation.get("outputUsage")}
    places = (_object(observation.get("usageDetails")), _object(observation.get("usage")), totals, observation)
    counts = next((counts for counts in map(logged_counts, places) if counts.input), TokenCounts())
    return {
        "gen_ai.usage.input_tokens": counts.input,
        "gen_ai.usage.output_tokens": counts.output,
        "gen_ai.usage.cache_read.input_tokens": counts.cached,
    }


def _prompt(logged: Any) -> tuple[list[Json], list[Any]]:
    """The messages and the tools. LangChain's handler logs each tool as a last message."""
    value, tools = parsed(logged), []
    if isinstance(value, dict) and "messages" in value:
        value, tools = value["messages"], list(value["tools"]) if isinstance(value.get("tools"), list) else []
    elif not isinstance(value, list):
        text = value if isinstance(value, str) else string(logged)
        return [{"role": "user", "content": text}] if text else [], []
    messages = []
    for message in value if isinstance(value, list) else ():
        if not isinstance(message, dict):
            continue
        if message.get("role") == "tool" and isinstance(message.get("content"), dict) and "tool_call_id" not in message:
            tools.append(message["content"])
        else:
            messages.append(_message(message))
    return messages, tools


def _message(message: Json) -> Json:
    return _object(message.get("additional_kwargs")) | message


def _object(value: Any) -> Json:
    found = parsed(value)
    return found if isinstance(found, dict) else {}
