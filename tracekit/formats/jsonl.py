"""tracekit's own JSON Lines: a request's whole body on each line, beside the columns that make it a trace again."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
import orjson
import polars as pl
import pyarrow as pa

from tracekit.common.errors import InputError
from tracekit.common.jsonio import Json, dumps, loads
from tracekit.content.batches import generated_texts
from tracekit.content.filler import Filler
from tracekit.content.render import Block, BlockRenderer, Link, Salts, Template, TraceMessage, recorded_messages
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.whole_prompts import whole_prompts
from tracekit.formats.tables.log import ANY_LOG
from tracekit.link.assemble import frame_of
from tracekit.trace.history import Row
from tracekit.trace.read import Trace
from tracekit.trace.schema import COLUMNS, FORMAT_VERSION
from tracekit.wire.apis import APIS

OPENING = b'{"tracekit":'


def write(trace: Trace) -> Iterator[bytes]:
    for row, body in _bodies(trace):
        line = {name: value for name, value in row.items() if value is not None and name != "interarrival_ns"}
        line["added"] = [{name: value for name, value in sent.items() if value is not None} for sent in row["added"]]
        if row["options"] is not None:
            # Text stands in the body alone wherever it can, so that there is one place to edit it.
            parts, texts = _parts(row["api"], loads(body), len(row["added"]))
            line = {name: value for name, value in line.items() if name not in parts or value != parts[name]}
            for sent, text in zip(line["added"], texts, strict=False):
                if sent["json"] == text:
                    del sent["json"]
        if "reply" in line:
            line["reply"] = orjson.Fragment(dumps(loads(line["reply"])))
        opening = {"tracekit": FORMAT_VERSION, "url": APIS[row["api"]].path, "has_text": row["options"] is not None}
        yield orjson.dumps({**opening, **line, "body": orjson.Fragment(body)})


def recognises(source: Source) -> bool:
    return {"tracekit", "body"} <= source.first.keys()


def read(source: Source) -> pl.DataFrame:
    if source.first.get("tracekit", FORMAT_VERSION) != FORMAT_VERSION:
        raise source.error(f"has format {source.first['tracekit']!r}, not {FORMAT_VERSION}. Upgrade tracekit.")
    if (rows := _as_exported(source)) is not None:
        source.zero_ns = 0
        return rows
    source.notes.append("the lines no longer agree with one another, so the turns were linked anew from the bodies")
    return ANY_LOG.read(source)


def _as_exported(source: Source) -> pl.DataFrame | None:
    """The trace that the lines describe, if it would send exactly their bodies."""
    digests: dict[int, int] = {}

    def row_of(line: Json) -> Json:
        digests[line["id"]] = hash(dumps(line["body"]))
        row = {name: line.get(name) for name in COLUMNS.names}
        if line["has_text"]:
            parts, texts = _parts(line["api"], line["body"], len(line["added"]))
            row |= {name: line.get(name, part) for name, part in parts.items()}
            texts += [""] * len(line["added"])
            row["added"] = [{"json": text, **sent} for sent, text in zip(line["added"], texts, strict=False)]
        return row | {"reply": dumps(line["reply"]).decode() if "reply" in line else None}

    try:
        trace = Trace(frame_of(row_of(line) for _, line in source.records()).select(COLUMNS.names))
        agree = all(digests[row["id"]] == hash(dumps(loads(body))) for row, body in _bodies(trace))
    except (InputError, LookupError, TypeError, ValueError, OverflowError, pa.ArrowException):
        return None
    return trace.frame() if agree else None


def _parts(api: str, body: Json, added: int) -> tuple[Json, list[str]]:
    """A body's `tools` and `options` columns, and the JSON of its last messages."""
    messages, tools, options = APIS[api].split(body)
    parts = {"tools": None if tools is None else dumps(tools).decode(), "options": dumps(options).decode()}
    return parts, [dumps(message).decode() for message in messages[max(len(messages) - added, 0) :]]


def _bodies(trace: Trace) -> Iterator[tuple[Row, bytes]]:
    """Bodies as they were recorded, and for a row without text as a replay with no salt would make them."""
    filler = Filler()
    renderer = cache(lambda api: BlockRenderer(APIS[api], Template(), filler, Salts()))

    def extend(row: Row, previous: Link | None, sent: Any) -> Link:
        if sent["json"] is not None:
            return Link(previous, sent["role"], sent["json"].encode())
        blocks = [Block(**block) for block in sent["blocks"] or ()]
        link: Link = renderer(row["api"]).extend(previous, TraceMessage(sent["role"], blocks=blocks))
        return link

    for row, links in whole_prompts(trace, extend):
        api, generated = APIS[row["api"]], row["options"] is None
        options: Json = {} if generated else loads(row["options"])
        api.continue_from(options, None)  # the history that it stood for is in the body
        if generated and row["model"]:
            options["model"] = row["model"]
        if generated and row["output_tokens"] and api.generates:
            api.options_with_length(options)[api.length_fields[0]] = row["output_tokens"]
        messages = (renderer(api.name).messages if generated else recorded_messages)(links[-1] if links else None)
        if generated and not api.generates:
            texts = msgspec.convert(row["added"], list[TraceMessage])
            messages = generated_texts(api, texts, filler, None, Template(), None)
        body = api.join(messages, row["tools"] and row["tools"].encode(), options)
        yield row, body.replace(b"\n", b" ").replace(b"\r", b" ")  # in JSON, these can only be layout
