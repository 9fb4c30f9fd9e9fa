"""What agents' session files have in common. They lack the system prompt and the tools, so only counts are taken."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from tracekit.common.jsonio import storable
from tracekit.formats.ingest.requests import to_trace
from tracekit.formats.ingest.source import Source, Tokens
from tracekit.formats.ingest.threads import with_growing_prompts
from tracekit.wire.tokens import TokenCounts

_UNKNOWN = TokenCounts()
_COUNTS = ("input_tokens", "output_tokens", "cached_tokens")
_SCHEMA = {
    **dict.fromkeys(("session", "parent_session", "model"), pl.String),
    **dict.fromkeys(("at", "arrival_ns", "end_ns", *_COUNTS), pl.Int64),
}


@dataclass
class AgentCall:
    at: int
    session: str  # a sub-agent has one of its own
    parent_session: str | None
    model: str | None
    arrival_ns: int
    end_ns: int
    counts: TokenCounts = _UNKNOWN


def agent_trace(source: Source, calls: Iterable[AgentCall], api: str) -> pl.DataFrame:
    values = []
    for call in calls:
        names = [name and storable(name) for name in (call.session, call.parent_session, call.model)]
        counts = [source.convert(count, Tokens | None, call.at) for count in call.counts[: len(_COUNTS)]]
        values.append([*names, call.at, call.arrival_ns, call.end_ns, *counts])
    rows = pl.DataFrame(values, _SCHEMA, orient="row").sort("arrival_ns", maintain_order=True)
    rows = rows.with_columns(
        api=pl.lit(api),
        status=pl.lit("ok"),
        tokens_source=pl.lit("server"),
        duration_ns=(pl.col("end_ns") - pl.col("arrival_ns")).clip(0),
    )
    source.notes.append(
        "session files lack the system prompt and tools, so prompts are generated at the logged lengths"
    )
    return with_growing_prompts(to_trace(source, rows))
