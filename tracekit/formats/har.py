"""HTTP Archives, as browsers, mitmproxy and Polly.JS write them. Of URLs and headers, nothing is kept."""

from base64 import b64decode
from datetime import datetime
from typing import Annotated, Any

import msgspec
import polars as pl
import pyarrow as pa

from tracekit.formats.cells import status_of
from tracekit.formats.exchanges import NOT_LLM_CALLS, api_of_url, linked, parsed, unix_ns, with_reply
from tracekit.formats.source import Source, codec_of
from tracekit.limits import MAX_BODY_BYTES, MAX_TIME_NS
from tracekit.trace.link import Exchange
from tracekit.trace.messages import utf8
from tracekit.units import MS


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

    def header(self, *names: str) -> str:
        return next((str(header.value) for header in self.headers if header.name.lower() in names), "")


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


def _exchange(source: Source, entry: _Entry, at: int) -> Exchange | None:
    request, response, api = entry.request, entry.response, api_of_url(entry.request.url)
    if request.method.upper() != "POST" or not api:
        source.count(NOT_LLM_CALLS)
        return None
    try:
        sent, answered = _bytes(request, request.post_data), _bytes(response, response.content)
    except (ValueError, OSError, pa.ArrowException) as error:
        raise source.error(f"has a body that cannot be decoded: {error}.", at) from None
    body = parsed(sent.decode(errors="replace"))
    if not isinstance(body, dict):
        source.count("calls saved without a JSON body, left out")
        return None
    start_ns = unix_ns(entry.started_date_time)
    call = Exchange(
        api=api,
        body=body,
        start_ns=start_ns,
        # `timings.wait` is no time to first token: it ends with the headers, or in some writers with the body.
        end_ns=None if entry.time is None or entry.time < 0 else start_ns + round(entry.time * MS),
        status=status_of(str(response.status)) or "failed",
        session=request.header("x-session-id", "session_id", "x-claude-code-session-id") or None,
        retry=request.header("x-stainless-retry-count") not in ("", "0"),
    )
    return with_reply(call, answered) if call.status == "ok" else call


def _bytes(message: _Message, content: _Content | None) -> bytes:
    if not content or not content.text:
        return b""
    if content.encoding != "base64":
        return utf8(content.text)
    # Polly.JS writes a list of pieces, which are still compressed.
    pieces = parsed(content.text) if content.text.startswith("[") else None
    data = b"".join(b64decode(str(piece)) for piece in pieces or [content.text])
    # A content-encoding header may stand over bytes that are already decoded, and Brotli has no signature.
    is_brotli = message.header("content-encoding") == "br" and not data.lstrip().startswith((b"{", b"data:", b"event:"))
    if not (codec := codec_of(data) or ("brotli" if is_brotli else None)):
        return data
    with pa.input_stream(pa.py_buffer(data), codec) as stream:
        unpacked: bytes = stream.read(MAX_BODY_BYTES)
        if stream.read(1):
            raise ValueError(f"it unpacks to over {MAX_BODY_BYTES >> 20} MB")
    return unpacked
