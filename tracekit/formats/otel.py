"""OpenTelemetry spans with GenAI or OpenInference attributes, in OTLP JSON, Jaeger's JSON, or a plain list."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import polars as pl

from tracekit.common.jsonio import Json
from tracekit.common.units import US
from tracekit.formats.ingest.calls import linked, unix_ns
from tracekit.formats.ingest.source import Source
from tracekit.formats.ingest.spans import BATCH_OPERATIONS, INPUT_TOKENS, OPERATIONS, SESSIONS, call_of, first_of
from tracekit.formats.openinference import as_gen_ai
from tracekit.link.linker import Call
from tracekit.wire.reply import string

_CONTAINERS = ("trace", "resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans", "spans")
_SPAN_IDS = ("spanId", "spanID", "span_id")
_GENERATING = ("chat", "completion", "text_completion", "generate_content", "call_llm")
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
    sessions = {span.trace: name for span in reversed(listed) if (name := first_of(span.attributes, *SESSIONS))}
    calls = list(_without_twins(source, _innermost(spans)))
    source.count("spans that are not LLM calls, left out", sum(not _is_call(span) for span in listed))
    source.count("spans that repeat or wrap a call, left out", sum(map(_is_call, listed)) - len(calls))
    chains = _response_chains(calls)
    return linked(source, (_call(source, span, sessions.get(span.trace) or chains.get(span.at)) for span in calls))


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
    attributes = as_gen_ai(given, record.get("span_kind"))
    own = record["context"] if isinstance(record.get("context"), dict) else record
    parent = first_of(record, "parentSpanId", "parentSpanID", "parent_span_id", "parent_id", "parent", "references")
    parent = parent[0] if parent and isinstance(parent, list) else parent
    parent = first_of(parent, *_SPAN_IDS) if isinstance(parent, dict) else parent
    trace = first_of(own, "traceId", "traceID", "trace_id") or ""
    return _Span(at, str(trace), str(first_of(own, *_SPAN_IDS) or f"#{at}"), str(parent), attributes, record)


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


def _is_call(span: _Span) -> bool:
    if operation := first_of(span.attributes, *OPERATIONS):
        is_counted = first_of(span.attributes, *INPUT_TOKENS) is not None
        return operation in _GENERATING or (string(operation) in BATCH_OPERATIONS and is_counted)
    return first_of(span.attributes, *INPUT_TOKENS, "gen_ai.input.messages", "gen_ai.prompt.0.content") is not None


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


def _without_twins(source: Source, spans: Iterable[_Span]) -> Iterator[_Span]:
    """Spans side by side with one response id are one call only if they overlap, since Ollama's ids repeat."""
    ends: dict[tuple[str, str], int] = {}
    for span in sorted(spans, key=lambda span: _times(source, span)[0]):
        start_ns, end_ns = _times(source, span)
        name = span.trace, string(span.attributes.get("gen_ai.response.id"))
        if not name[1] or start_ns > ends.get(name, -1):
            ends[name] = end_ns or start_ns
            yield span


def _response_chains(spans: list[_Span]) -> dict[int, str]:
    """Takes spans in order of start. Those that continue a stored response are named after the chain's first."""
    by_response: dict[str, _Span] = {}
    chains: dict[int, str] = {}
    for span in spans:
        previous_id = string(span.attributes.get("gen_ai.request.previous_response.id"))
        if previous_id and (previous := by_response.get(previous_id)):
            chains[span.at] = chains.setdefault(previous.at, previous_id)
        by_response[string(span.attributes.get("gen_ai.response.id"))] = span
    return chains


def _call(source: Source, span: _Span, usual_session: Any) -> Call:
    known, status = span.attributes, span.fields.get("status", span.fields.get("status_code"))
    code = (
        first_of(status, "code", "status_code") if isinstance(status, dict) else known.get("otel.status_code", status)
    )
    failed = code == 2 or "error" in str(code).lower() or known.get("error") is True
    known = known | {SESSIONS[0]: first_of(known, *SESSIONS) or usual_session}
    return call_of(source, span.at, known, _times(source, span), trace=span.trace or None, failed=failed)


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
        first_of(fields, f"{side}TimeUnixNano", f"{side}_time_unix_nano", f"{side}_time") for side in ("start", "end")
    )
    if start is None:
        raise source.error("has no start time.", span.at)
    return moment(start), moment(end) if end else None
