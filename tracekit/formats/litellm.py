"""LiteLLM's spend logs and logging payloads, with or without the text."""

import polars as pl

from tracekit.formats.tables.log import Layout


def _without_placeholders(rows: pl.DataFrame) -> pl.DataFrame:
    is_known = {
        "input_tokens": pl.col("input_tokens") > 0,
        "output_tokens": pl.col("input_tokens") > 0,
        "session": pl.col("session").is_duplicated(),  # a call that names none gets a random one
        "ttft_ns": pl.col("ttft_ns") < pl.col("duration_ns"),  # equal where the reply was not streamed
    }
    return rows.with_columns(pl.when(known).then(name) for name, known in is_known.items() if name in rows.columns)


LAYOUT = Layout(
    {
        "arrival": "startTime",
        "first_token": "completionStartTime",
        "end": "endTime",
        "input_tokens": "prompt_tokens",
        "output_tokens": "completion_tokens",
    },
    {
        "id": ("request_id", "id"),
        "cache_hit": "cache_hit",
        "cached_tokens": "metadata.usage_object.prompt_tokens_details.cached_tokens",
        "options": "model_parameters",
        "api": "call_type",
        "session": "session_id",
        "group": "team_id",
        "model": "model",
        "status": "status",
        "body": "proxy_server_request",
        "messages": "messages",
        "reply": "response",
    },
    tokens_source="server",
    placeholders=("litellm_truncated", "redacted-by-litellm"),
    adjust=_without_placeholders,
)
