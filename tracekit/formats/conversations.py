"""Chat data sets: ShareGPT, `messages` lists, and MT-Bench's user turns. Each reply in them was one request."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

import numpy as np
import polars as pl

from tracekit.common.jsonio import Json, dumps, storable
from tracekit.common.limits import MAX_TIME_NS
from tracekit.common.units import MS
from tracekit.content.filler import seeded_words
from tracekit.content.messages import MESSAGE_TOKENS, fingerprint_of
from tracekit.formats.ingest.calls import parsed
from tracekit.formats.ingest.log import ANY_LOG
from tracekit.formats.ingest.source import Source
from tracekit.link.assemble import frame_of
from tracekit.trace.schema import COLUMNS
from tracekit.wire.reply import string

_LISTS = ("conversations", "conversation", "messages", "turns")
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)
_REPLY_NS, _TOKEN_NS = 200 * MS, 20 * MS  # a nominal server, which places later turns for open mode


def recognises(source: Source) -> bool:
    name = next((name for name in _LISTS if isinstance(source.first.get(name), list)), None)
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


def _rows(source: Source) -> Iterator[Json]:
    """The file states the links, so the linker is not asked: it would read the whole history at every turn."""
    rng, ids, names = np.random.default_rng(source.options.seed), count(), Counter[str]()
    for number, (at, record) in enumerate(source.records()):
        name = storable(str(record.get("id", record.get("question_id", number))))
        names[name] += 1
        model, tools = storable(string(record.get("model"))), _tools(record.get("tools"))
        shared: Json = {
            "session": name if names[name] == 1 else f"{name}~{names[name]}",
            "group": storable(string(record.get("category"))) or None,
            "model": model or None,
            "tokens_source": "estimate",
            "tools": dumps(tools).decode() if tools else None,
            "options": dumps({"model": model} if model else {}).decode(),
        }
        turns = list(_turns(_messages(source, record, at)))
        if len(turns) > 1 and not turns[-1][1]:
            turns.pop()
            source.count("last messages that got no reply, left out")
        source.count("empty conversations, left out", not turns)
        parent, end_ns, history = None, 0, source.options.count_tokens(shared["tools"] or "")
        echoed: list[Json] = []
        for asked, reply in turns:
            is_users = parent is not None and asked[0]["role"] != "tool"
            think_ns = round(rng.exponential(source.options.think_ns)) if is_users else 0
            history += _tokens(source, asked) + MESSAGE_TOKENS * (len(echoed) + len(asked))
            output = max(math.ceil(_tokens(source, reply)), 1) if reply else source.options.output_tokens
            if end_ns + think_ns > MAX_TIME_NS:
                raise source.error("would last over 10 years. Lower --think-time.", at)
            row: Json = shared | {
                "id": next(ids),
                "arrival_ns": end_ns + think_ns,
                "input_tokens": math.ceil(history),
                "output_tokens": output,
                "added": [*(_stored(message, parent) for message in echoed), *map(_stored, asked)],
                "reply": dumps(reply).decode() if reply else None,
            }
            yield row if parent is None else row | {"parents": [parent], "base": parent, "think_ns": think_ns}
            parent, echoed, history = row["id"], reply, history + output
            end_ns += think_ns + _REPLY_NS + output * _TOKEN_NS


def _tokens(source: Source, messages: list[Json]) -> float:
    return sum(
        source.options.output_tokens
        if isinstance(message, _StandIn)
        else fingerprint_of(message["role"], message, source.options.count_tokens).tokens
        for message in messages
    )


def _stored(message: Json, reply_to: int | None = None) -> Json:
    return {"role": storable(message["role"]), "json": dumps(message).decode(), "reply_to": reply_to}


class _StandIn(dict[str, Any]):
    """A reply that the source lacks. Live history puts the server's own in its place."""


def _turns(messages: list[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    """What was asked and what was answered, in pairs. A greeting before any question is part of the first prompt."""
    asked: list[Json] = []
    for is_reply, run in groupby(messages, lambda message: message["role"] == "assistant"):
        if is_reply and any(message["role"] != "system" for message in asked):
            yield asked, list(run)
            asked = []
        else:
            asked += run
    if any(message["role"] not in ("system", "assistant") for message in asked):
        yield asked, []


def _messages(source: Source, record: Json, at: int) -> list[Json]:
    listed = next((record[name] for name in _LISTS if isinstance(record.get(name), list)), None)
    if listed is None:
        raise source.error(f"has no list of messages under any of {', '.join(_LISTS)}.", at)
    messages: list[Json] = [{"role": "system", "content": record["system"]}] if record.get("system") else []
    call_id = None
    for item in listed:
        if isinstance(item, str):
            words = "".join(seeded_words(f"{at} {len(messages)}", source.options.output_tokens))
            messages += {"role": "user", "content": item}, _StandIn(role="assistant", content=words.strip())
            source.count("replies not in the file, given --output-tokens")
        elif isinstance(item, dict) and isinstance(item.get("role"), str):
            messages.append(item)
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
