"""One call from a span's attributes, under the names of OpenTelemetry's GenAI conventions."""

from typing import Any

from tracekit.common.jsonio import Json
from tracekit.common.units import SECOND
from tracekit.formats.ingest.calls import holds_the_prompt
from tracekit.formats.ingest.source import Seconds, Source, Tokens
from tracekit.formats.ingest.span_messages import body_of, reply_of
from tracekit.formats.tables.cells import status_of
from tracekit.link.linker import Call
from tracekit.wire.apis import DEFAULT_API
from tracekit.wire.apis.batches import Embeddings, Rerank
from tracekit.wire.reply import string
from tracekit.wire.tokens import settled

INPUT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
OPERATIONS = ("gen_ai.operation.name", "llm.request.type")
BATCH_OPERATIONS = {"embeddings": Embeddings.name, "embedding": Embeddings.name, "rerank": Rerank.name}
SESSIONS = ("gen_ai.conversation.id", "session.id", "exgentic.session.id")
_OUTPUT_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
_CACHE_READS = ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens")
_CACHE_WRITES = ("gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_creation_input_tokens")
_TTFT = ("gen_ai.latency.time_to_first_token", "gen_ai.response.time_to_first_chunk")


def first_of(fields: Json, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def call_of(
    source: Source, at: int, attributes: Json, times: tuple[int, int | None], *, trace: str | None, failed: bool
) -> Call:
    prompt, output, cached, written = (
        source.convert(first_of(attributes, *names), Tokens | None, at)
        for names in (INPUT_TOKENS, _OUTPUT_TOKENS, _CACHE_READS, _CACHE_WRITES)
    )
    counts = settled(prompt, output, cached, cache_written=written)
    source.count("prompt counts that left out the cache, added up", (counts.input or 0) > (prompt or 0))
    body = body_of(attributes)
    batch_api = BATCH_OPERATIONS.get(string(first_of(attributes, *OPERATIONS)))  # a span has no place for its texts
    if batch_api or not holds_the_prompt(body, counts.input):
        body = {"model": body.get("model")}
    start_ns, end_ns = times
    if end_ns is not None and end_ns < start_ns:
        source.count("ends and first tokens at an impossible time, taken as unknown")
        end_ns = None
    ttft_s = source.convert(first_of(attributes, *_TTFT), Seconds | None, at)
    return Call(
        api=batch_api or DEFAULT_API.name,
        body=body,
        reply=reply_of(attributes),
        start_ns=start_ns,
        end_ns=end_ns,
        status=_status(attributes, failed),
        ttft_ns=None if ttft_s is None else round(ttft_s * SECOND),
        input_tokens=counts.input,
        output_tokens=counts.output,
        cached_tokens=counts.cached,
        session=str(first_of(attributes, *SESSIONS) or "") or None,
        agent=string(attributes.get("gen_ai.agent.name")) or None,
        trace=trace,
    )


def _status(attributes: Json, failed: bool) -> str:
    if not failed and "error.type" not in attributes:
        return "ok"
    said = str(first_of(attributes, "http.response.status_code", "error.type"))
    return "rejected" if status_of(said) == "rejected" or "RateLimit" in said else "failed"
