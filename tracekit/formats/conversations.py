"""ShareGPT, `messages` lists, MT-Bench's user turns and agents' trajectories. Each reply was one request."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, groupby, takewhile
from typing import Any

import numpy as np
import polars as pl

from tracekit.common.jsonio import Json, dumps, storable
from tracekit.formats.ingest.calls import parsed
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.transcripts import StandIn, Transcript
from tracekit.formats.tables.log import ANY_LOG
from tracekit.link.assemble import frame_of
from tracekit.trace.schema import COLUMNS
from tracekit.wire.reply import string

_TRAJECTORIES = ("history", "traj", "trajectory")  # in these the "user" is a tool, and does not pause to think
_LISTS = ("conversations", "conversation", "messages", "turns", *_TRAJECTORIES)
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "ai"), "assistant"
)


def recognises(source: Source) -> bool:
    name = _list_name(source.first)
    if name != "messages":
        return name is not None
    # A list of messages can also be one request: a body as it was sent, or a row of a log.
    ends_in_reply = any(isinstance(last, dict) and last.get("role") == "assistant" for last in source.first[name][-1:])
    return ends_in_reply or not ("model" in source.first or ANY_LOG.recognises(source))


def read(source: Source) -> pl.DataFrame:
    source.has_times = False
    rows = frame_of(_rows(source)).select(COLUMNS.names)
    if rows.is_empty():
        raise source.error("has no conversations with a prompt in them.")
    return rows.sort("arrival_ns", "id")


def _list_name(record: Json) -> str | None:
    for name in _LISTS:
        listed = record.get(name)
        if not isinstance(listed, list):
            continue
        if name not in _TRAJECTORIES or any(isinstance(first, dict) and "role" in first for first in listed[:1]):
            return name
    return None


def _rows(source: Source) -> Iterator[Json]:
    rng, ids, names = np.random.default_rng(source.options.seed), count(), Counter[str]()
    for number, (at, record) in enumerate(source.records()):
        name = storable(str(record.get("id", record.get("question_id", number))))
        names[name] += 1
        session = name if names[name] == 1 else f"{name}~{names[name]}"
        group = storable(string(record.get("category"))) or None
        transcript = Transcript(source, at, ids, {"session": session, "group": group})
        options = {"model": record["model"]} if string(record.get("model")) else {}
        tools, has_a_user = _tools(record.get("tools")), _list_name(record) not in _TRAJECTORIES

        turns = list(_turns(_from_first_question(source, _messages(source, record, at))))
        if len(turns) > 1 and not turns[-1][1]:
            turns.pop()
            source.count("last messages that got no reply, left out")
        source.count("empty conversations, left out", not turns)
        for asked, reply in turns:
            is_users = has_a_user and transcript.latest is not None and asked[0]["role"] != "tool"
            think_ns = round(rng.exponential(source.options.think_ns)) if is_users else 0
            yield transcript.turn(asked, reply, think_ns, options, tools)


def _from_first_question(source: Source, messages: list[Json]) -> list[Json]:
    """Many templates refuse a conversation that the model begins."""
    opening = list(takewhile(lambda message: message["role"] in ("system", "assistant"), messages))
    system = [message for message in opening if message["role"] == "system"]
    source.count("replies that begin a conversation, left out", len(opening) - len(system))
    return system + messages[len(opening) :]


def _turns(messages: list[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    """What was asked and what was answered, in pairs."""
    asked: list[Json] = []
    for is_reply, run in groupby(messages, lambda sent: sent["role"] == "assistant" and not isinstance(sent, _Example)):
        if is_reply and any(message["role"] != "system" for message in asked):
            yield asked, list(run)
            asked = []
        else:
            asked += run
    if any(message["role"] not in ("system", "assistant") for message in asked):
        yield asked, []


class _Example(dict[str, Any]):
    """A message of a demonstration in the prompt, which no model wrote."""


def _of_trajectory(item: Json) -> Json:
    """Without the agent's own notes, which it did not send."""
    role = _ROLES.get(item["role"], item["role"])
    content = item.get("content", item.get("text") or item.get("system_prompt"))
    call_ids = item.get("tool_call_ids")
    call_id = call_ids[0] if call_ids and isinstance(call_ids, list) else item.get("tool_call_id")
    extras = {"tool_calls": item.get("tool_calls"), "tool_call_id": call_id}
    message = {"role": role, "content": content} | {name: value for name, value in extras.items() if value}
    return _Example(message) if item.get("is_demo") else message


def _messages(source: Source, record: Json, at: int) -> list[Json]:
    name = _list_name(record)
    if name is None:
        raise source.error(f"has no list of messages under any of {', '.join(_LISTS)}.", at)
    messages: list[Json] = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    call_id = None
    for item in record[name]:
        if isinstance(item, str):
            reply = StandIn(f"{at} {len(messages)}", source.options.output_tokens)
            messages += {"role": "user", "content": item}, reply
            source.count("replies not in the file, given --output-tokens")
        elif isinstance(item, dict) and isinstance(item.get("role"), str):
            messages.append(_of_trajectory(item) if name in _TRAJECTORIES else item)
        elif not isinstance(item, dict) or not isinstance(item.get("from"), str):
            raise source.error('has a message with neither "role" nor "from".', at)
        elif item["from"] == "function_call" and isinstance(call := parsed(item.get("value")), dict):
            call_id, arguments = f"call_{len(messages)}", call.get("arguments", {})
            function = {"name": call.get("name"), "arguments": string(arguments) or dumps(arguments).decode()}
            calls = [{"id": call_id, "type": "function", "function": function}]
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
        else:
            speaker = item["from"].lower()
            role = "assistant" if speaker == "function_call" else _ROLES.get(speaker, speaker)
            message = {"role": role if role in ("system", "assistant") else "user", "content": item.get("value") or ""}
            # Servers refuse a tool's result without its call.
            messages.append(
                message | {"role": "tool", "tool_call_id": call_id} if role == "tool" and call_id else message
            )
            call_id = None
    return messages


def _tools(tools: Any) -> list[Any]:
    """ShareGPT keeps them in a string, and without the wrapper that the API wants."""
    listed = parsed(tools)
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool
        for tool in (listed if isinstance(listed, list) else ())
    ]
