"""HTTP Archives, as browsers, mitmproxy and Polly.JS write them. Of the headers, only a session's name is kept."""

from base64 import b64decode
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any

import msgspec
import polars as pl

from tracekit.common.limits import MAX_TIME_NS
from tracekit.common.units import MS
from tracekit.content.messages import utf8
from tracekit.formats.ingest.calls import NOT_LLM_CALLS, api_of_url, linked, parsed, unix_ns
from tracekit.formats.ingest.source import Source, codec_of
from tracekit.link.capture import Capture, to_call
from tracekit.link.linker import Call


class _Header(msgspec.Struct):
    name: str
    value: Any = ""


class _Content(msgspec.Struct):
    text: str | None = None
    encoding: str | None = None


class _Message(msgspec.Struct, rename="camel"):
    """A request or a response."""

    method: str = ""
    url: str = ""
    status: int = 0
    headers: list[_Header] = []
    post_data: _Content | None = None
    content: _Content | None = None


class _Entry(msgspec.Struct, rename="camel"):
    started_date_time: datetime
    request: _Message
    response: _Message
    time: Annotated[float, msgspec.Meta(le=MAX_TIME_NS / MS)] | None = None


def recognises(source: Source) -> bool:
    return isinstance(source.first.get("log"), dict) and "entries" in source.first["log"]


def read(source: Source) -> pl.DataFrame:
    logs = [source.convert(record.get("log"), dict[str, Any], at) for at, record in source.records()]
    entries = [entry for log in logs for entry in source.convert(log.get("entries"), list[Any], 1)]
    source.unit = "entry"
    calls = (_exchange(source, source.convert(entry, _Entry, at), at) for at, entry in enumerate(entries, 1))
    return linked(source, [call for call in calls if call])


def _exchange(source: Source, entry: _Entry, at: int) -> Call | None:
    request, response, api = entry.request, entry.response, api_of_url(entry.request.url)
    if request.method.upper() != "POST" or not api:
        source.count(NOT_LLM_CALLS)
        return None
    start_ns = unix_ns(entry.started_date_time)
    try:
        (body, body_encoding), (reply, reply_encoding) = _payload(request), _payload(response)
    except ValueError:
        raise source.error("has a body that is not the base64 that it claims to be.", at) from None
    capture = Capture(
        api,
        start_ns,
        headers=_headers(request) | {"content-encoding": body_encoding},
        body=[body],
        http_status=response.status if response.status > 0 else None,
        hung_up=response.status <= 0,
        reply=[reply],
        reply_encoding=reply_encoding,
        # No time to first token: `timings.wait` ends with the headers, or in some writers with the body.
        end_ns=None if entry.time is None or entry.time < 0 else start_ns + round(entry.time * MS),
    )
    try:
        call = to_call(capture)
    except ValueError:
        source.count("calls saved without a JSON body, left out")
        return None
    source.count(NOT_LLM_CALLS, not call)
    # Browsers often save no text for a stream, which is no fault of the server's.
    return replace(call, status="ok") if call and not reply and response.status == 200 else call


def _headers(message: _Message) -> dict[str, str]:
    return {header.name.lower(): str(header.value) for header in message.headers}


def _payload(message: _Message) -> tuple[bytes, str]:
    """The bytes, and how they are still compressed. The header may stand over bytes that were decoded."""
    content = message.post_data or message.content
    if not content or not content.text or content.encoding != "base64":
        return utf8((content and content.text) or ""), ""
    pieces = parsed(content.text) if content.text.startswith("[") else None  # Polly.JS writes a list
    data = b"".join(b64decode(str(piece)) for piece in pieces or [content.text])
    is_plain = data.lstrip().startswith((b"{", b"data:", b"event:", b":"))
    return data, "" if is_plain else codec_of(data) or _headers(message).get("content-encoding", "")
