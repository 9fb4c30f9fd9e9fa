"""OpenTelemetry GenAI spans, in OTLP JSON, Jaeger's JSON, or a plain list."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import polars as pl

from tracekit.common.jsonio import Json, dumps
from tracekit.common.units import SECOND, US
from tracekit.formats.ingest.calls import linked, unix_ns
from tracekit.formats.ingest.source import Seconds, Source, Tokens
from tracekit.formats.otel_messages import body_of, reply_of
from tracekit.link.linker import Call
from tracekit.wire.reply import string

_CONTAINERS = ("trace", "resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans", "spans")
_SPAN_IDS = ("spanId", "spanID", "span_id")
_GENERATING = ("chat", "completion", "text_completion", "generate_content", "call_llm")
_SESSIONS = ("gen_ai.conversation.id", "session.id", "exgentic.session.id")
_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
_CACHED = ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens")
_TEMPLATE_BYTES = 64
_DEEPEST = 200  # spans above one, so that a cycle ends


class _Span(NamedTuple):
    at: int
    trace: str
    id: str
    parent: str
    attributes: Json
    fields: Json


def recognises(source: Source) -> bool:
    first = next(_span_records(source.first), {})
    return any(name in first for name in (*_SPAN_IDS, "context")) and bool(
        {"attributes", "tags", "kind"} & first.keys()
    )


def read(source: Source) -> pl.DataFrame:
    records = [span for _, record in source.records() for span in _span_records(record)]
    source.unit = "span"
    listed = [_span(source, at, record) for at, record in enumerate(records, 1)]
    spans = {(span.trace, span.id): span for span in listed}
    sessions = {span.trace: name for span in reversed(listed) if (name := _get(span.attributes, *_SESSIONS))}
    calls = {
        (string(span.attributes.get("gen_ai.response.id")) and (span.trace, span.attributes["gen_ai.response.id"]))
        or span.at: span
        for span in _innermost(spans)
    }
    source.count("spans that are not LLM calls, left out", sum(not _is_call(span) for span in listed))
    source.count("spans that repeat or wrap a call, left out", sum(map(_is_call, listed)) - len(calls))
    return linked(source, [_exchange(source, span, sessions.get(span.trace)) for span in calls.values()])


def _span_records(value: Any) -> Iterator[Json]:
    if isinstance(value, list):
        for item in value:
            yield from _span_records(item)
    elif isinstance(value, dict):
        inner = [value[name] for name in _CONTAINERS if isinstance(value.get(name), list | dict)]
        yield from _span_records(inner) if inner else [value]


def _span(source: Source, at: int, record: Json) -> _Span:
    given = record.get("attributes") or record.get("tags") or {}
    if not isinstance(given, dict):
        given = {str(pair.get("key")): _untyped(pair.get("value")) for pair in source.convert(given, list[Json], at)}
    own = record["context"] if isinstance(record.get("context"), dict) else record
    parent = _get(record, "parentSpanId", "parentSpanID", "parent_span_id", "parent_id", "parent", "references")
    parent = parent[0] if parent and isinstance(parent, list) else parent
    parent = _get(parent, *_SPAN_IDS) if isinstance(parent, dict) else parent
    trace = _get(own, "traceId", "traceID", "trace_id") or ""
    return _Span(at, str(trace), str(_get(own, *_SPAN_IDS) or f"#{at}"), str(parent), given, record)


def _untyped(value: Any) -> Any:
    """An OTLP value without the wrappers that name its type."""
    if not isinstance(value, dict) or not value:
        return value
    kind, inner = next(iter(value.items()))
    items = inner.get("values") if isinstance(inner, dict) and isinstance(inner.get("values"), list) else []
    if kind == "kvlistValue":
        return {str(item.get("key")): _untyped(item.get("value")) for item in items or () if isinstance(item, dict)}
    if kind == "intValue" and string(inner).isascii() and string(inner).isdigit() and len(inner) < 20:
        return int(inner)
    return [_untyped(item) for item in items or ()] if kind == "arrayValue" else inner


def _get(fields: Json, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _is_call(span: _Span) -> bool:
    if operation := _get(span.attributes, "gen_ai.operation.name", "llm.request.type"):
        return operation in _GENERATING
    return _get(span.attributes, *_INPUT, "gen_ai.input.messages", "gen_ai.prompt.0.content") is not None


def _innermost(spans: dict[tuple[str, str], _Span]) -> Iterator[_Span]:
    """A framework and an SDK each make a span of one call. The inner one counts, with what only the outer knows."""

    def calls_around(span: _Span) -> Iterator[_Span]:
        for _ in range(_DEEPEST):
            if (span.trace, span.parent) not in spans:
                return
            if _is_call(span := spans[span.trace, span.parent]):
                yield span

    calls = [(span, list(calls_around(span))) for span in spans.values() if _is_call(span)]
    wrappers = {outer.at for _, around in calls for outer in around}
    calls = [(span, around) for span, around in calls if span.at not in wrappers]
    wrapped = Counter(outer.at for _, around in calls for outer in around)
    for span, around in calls:
        for outer in around:
            if wrapped[outer.at] == 1:
                span = span._replace(attributes=outer.attributes | span.attributes)
        yield span


def _exchange(source: Source, span: _Span, trace_session: Any) -> Call:
    known, fields = span.attributes, span.fields
    input_tokens, output_tokens, cached_tokens = (
        source.convert(_get(known, *names), Tokens | None, span.at) for names in (_INPUT, _OUTPUT, _CACHED)
    )
    body = body_of(known)
    if len(dumps(body)) < 1.5 * (input_tokens or 0) - _TEMPLATE_BYTES:
        body = {"model": body.get("model")}  # tools or media were not logged, so the text would be a lighter load
    status = fields.get("status")
    code = _get(status, "code", "status_code") if isinstance(status, dict) else known.get("otel.status_code")
    failed = code == 2 or "error" in str(code).lower() or known.get("error") is True or "error.type" in known
    ttft = _get(known, "gen_ai.latency.time_to_first_token", "gen_ai.response.time_to_first_chunk")
    ttft_s = source.convert(ttft, Seconds | None, span.at)
    start_ns, end_ns = _times(source, span)
    return Call(
        body=body,
        reply=reply_of(known),
        start_ns=start_ns,
        end_ns=end_ns,
        status="failed" if failed else "ok",
        ttft_ns=None if ttft_s is None else round(ttft_s * SECOND),
        input_tokens=input_tokens or None,
        output_tokens=output_tokens,
        cached_tokens=cached_tokens,
        session=str(_get(known, *_SESSIONS) or trace_session or "") or None,
        agent=string(known.get("gen_ai.agent.name")) or None,
        trace=span.trace or None,
    )


def _times(source: Source, span: _Span) -> tuple[int, int | None]:
    def moment(value: Any) -> int:
        if isinstance(value, float) and 0 <= value < 2**62:  # a tool in JavaScript has been at it
            return int(value)
        is_date = isinstance(value, str) and not value.isdecimal()
        return unix_ns(source.convert(value, datetime, span.at)) if is_date else source.convert(value, int, span.at)

    fields = span.fields
    if "spanID" in fields and "startTime" in fields:
        start_ns = moment(fields["startTime"]) * US
        return start_ns, start_ns + moment(fields["duration"]) * US if "duration" in fields else None
    start, end = (
        _get(fields, f"{side}TimeUnixNano", f"{side}_time_unix_nano", f"{side}_time") for side in ("start", "end")
    )
    if start is None:
        raise source.error("has no start time.", span.at)
    return moment(start), moment(end) if end else None
