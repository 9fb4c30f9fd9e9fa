"""What every format's requests go through to become a trace's rows: cleaning, ordering, linking and content."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from tracekit.common.jsonio import Json, dumps, loads
from tracekit.formats.ingest.calls import NOT_LLM_CALLS, api_of_body, api_of_url, holds_the_prompt, linked, parsed
from tracekit.formats.ingest.hash_ids import with_blocks
from tracekit.formats.ingest.sessions import with_parents
from tracekit.formats.ingest.source import Source
from tracekit.formats.tables.cells import translated
from tracekit.formats.tables.checks import kept
from tracekit.formats.tables.table import cell_text
from tracekit.link.capture import Capture, call_with_body
from tracekit.link.linker import Call
from tracekit.trace.history import Row
from tracekit.trace.validate import DTYPES
from tracekit.wire.apis import APIS, BATCH_APIS, DEFAULT_API
from tracekit.wire.values import mapping

_LITELLM_CALLS = {
    "completion": "chat",
    "text_completion": "completions",
    "anthropic_messages": "messages",
    "embedding": "embeddings",
}
_AS_LOGGED = ("status", "ttft_ns", "input_tokens", "output_tokens", "cached_tokens", "group", "session")


def to_trace(source: Source, rows: pl.DataFrame, block_size: int = 512, texts: Iterable[Json] = ()) -> pl.DataFrame:
    """Takes `at` (a row's place in the file), any of a trace's plain columns, and the fields of a log.

    Where a row `has_text`, that is the item of `texts` that its `line` names. Times stay on the file's own clock.
    """
    if "api" in rows.columns:
        apis = translated(rows["api"], _api_named)
        if apis.count():  # otherwise the column is about something else
            rows = kept(source, rows, pl.col("api").is_null() | apis.is_not_null(), NOT_LLM_CALLS)
        rows = rows.with_columns(translated(rows["api"], _api_named))
    rows = _in_order(source, rows)
    if "has_text" in rows.columns and rows["has_text"].any():
        calls = (call for row in _with_texts(rows, texts) if (call := _call(source, row)))
        return linked(source, calls, may_stream=source.may_stream)
    if "input_tokens" not in rows.columns or not rows["input_tokens"].count():
        raise source.error("has neither prompts nor their lengths. Give --column input_tokens=NAME.")
    if rows["input_tokens"].has_nulls():
        rows = kept(source, rows, pl.col("input_tokens").is_not_null(), "rows with no prompt length, left out")
    if {"session", "parent", "hash_ids"} & set(rows.columns):
        absent = [name for name in ("session", "status", "duration_ns") if name not in rows.columns]
        rows = rows.with_columns(pl.lit(None, DTYPES[name]).alias(name) for name in absent)
        rows = with_parents(source, rows.with_columns(id=pl.int_range(pl.len())))
    if "hash_ids" in rows.columns:
        stated = rows["block_size"].max() if "block_size" in rows.columns else None
        rows = with_blocks(source, rows, stated if isinstance(stated, int) and stated else block_size)
    return rows.select(name for name in DTYPES if name in rows.columns)


def _with_texts(rows: pl.DataFrame, texts: Iterable[Json]) -> Iterator[Row]:
    numbered = enumerate(texts)
    for row in rows.sort("line").iter_rows(named=True):
        yield row | next((text for line, text in numbered if line == row["line"]), {})


def _in_order(source: Source, rows: pl.DataFrame) -> pl.DataFrame:
    arrival = pl.col("arrival_ns")
    if rows.is_empty():
        raise source.error("has no requests.")
    if rows["arrival_ns"].has_nulls():
        raise source.error("has no arrival time. Mend or remove it.", rows.filter(arrival.is_null())["at"][0])
    if not (steps_back := rows.select((arrival < arrival.shift()).sum()).item()):
        return rows
    source.count("rows out of order, sorted", steps_back)
    return rows.sort(arrival, maintain_order=True)


def _api_named(name: str) -> str | None:
    """From our name, a route, or LiteLLM's name for the call, which starts with an "a" where it is asynchronous."""
    name = name.lower()
    for spelling in (name, name.removeprefix("a")):
        if known := (spelling if spelling in APIS else _LITELLM_CALLS.get(spelling)):
            return known
    return api_of_url(name)


def _body(row: Row) -> Json:
    """The request as it was logged whole, or put together from its parts. Empty where there is no text."""
    body = None if row.get("body_is_cut") else parsed(row.get("body"))
    body = body.get("body", body) if isinstance(body, dict) else None  # some log the whole HTTP request
    if isinstance(body, dict) and any(api.is_call(body) for api in APIS.values()):
        return body
    messages = None if row.get("messages_is_cut") else parsed(row.get("messages"))
    options = parsed(row.get("options"))
    body = dict(options) if isinstance(options, dict) else {}
    if messages and isinstance(messages, list) and row.get("api") not in BATCH_APIS:
        body["messages"] = messages
    elif row.get("prompt"):
        api = APIS.get(row.get("api") or "", DEFAULT_API)
        body = loads(api.join([("user", dumps(api.message("user", cell_text(row["prompt"]) or "")))], None, body))
    else:
        return {}
    return body if holds_the_prompt(body, row.get("input_tokens")) else {}


def _call(source: Source, row: Row) -> Call | None:
    body = _body(row)
    if row.get("model"):
        body.setdefault("model", row["model"])
    if not (api := row.get("api") or (api_of_body(body) if body.keys() - {"model"} else DEFAULT_API.name)):
        source.count(NOT_LLM_CALLS)
        return None
    logged = {name: row[name] for name in _AS_LOGGED if row.get(name) is not None}
    if "output_tokens" in logged:
        logged["tokens_source"] = row["tokens_source"]
    if row.get("duration_ns") is not None:
        logged["end_ns"] = row["arrival_ns"] + row["duration_ns"]
    reply = _logged_reply(api, text := cell_text(row.get("reply")) or "")
    if reply is None and (decoded := _decoded_reply(api, body, row["arrival_ns"], text)):
        return replace(decoded, **logged)
    known = {"status": None, "tokens_source": row["tokens_source"], **logged}
    return Call(api=api, body=body, reply=reply or (), start_ns=row["arrival_ns"], **known)


def _logged_reply(api: str, text: str) -> list[Any] | None:
    """A log may hold the reply's messages, or its bare text. None where it holds the reply's whole body."""
    reply = parsed(text) if text.lstrip().startswith(("{", "[")) else None
    if isinstance(reply, dict):
        return [reply] if "role" in reply and "usage" not in reply else None
    if isinstance(reply, list) or not text:
        return reply or []
    return None if text.lstrip().startswith(("data:", "event:")) else [APIS[api].message("assistant", text)]


def _decoded_reply(api: str, body: Json, start_ns: int, text: str) -> Call | None:
    """None if the text is neither a reply nor an error of that API."""
    decoded = call_with_body(Capture(api, start_ns, reply=[text.encode()]), body)
    if decoded and not decoded.reply and not mapping(parsed(text)).get("error"):
        return None
    return decoded
