"""NVIDIA Dynamo's request traces: a server's own record, among events of tools that say nothing of the load."""

import polars as pl

from tracekit.formats.tables.log import Layout

LAYOUT = Layout(
    {"arrival": "event.request.request_received_ms", "input_tokens": "event.request.input_tokens"},
    {
        "id": "event.request.request_id",
        "model": "event.request.model",
        "output_tokens": "event.request.output_tokens",
        "cached_tokens": "event.request.cached_tokens",
        "ttft": "event.request.ttft_ms",
        "duration": "event.request.total_time_ms",
        "hash_ids": "event.request.replay.input_sequence_hashes",
        "block_size": "event.request.replay.trace_block_size",
        "session": "event.agent_context.session_id",
        "parent_session": "event.agent_context.parent_session_id",
    },
    block_size=16,
    tokens_source="server",
    adjust=lambda rows: rows.filter(pl.col("arrival_ns").is_not_null()),
)
