"""OpenRouter's export of an account's activity."""

from tracekit.formats.tables.log import Layout

LAYOUT = Layout(
    {"id": "generation_id", "arrival": "created_at", "input_tokens": "tokens_prompt"},
    {
        "output_tokens": "tokens_completion",
        "cached_tokens": "tokens_cached",
        "model": "model_permaslug",
        "group": "app_name",
        "ttft": "time_to_first_token_ms",
        "status": "CASE WHEN cancelled THEN 'cancelled'"
        " WHEN finish_reason_normalized = 'error' THEN 'failed' ELSE 'ok' END",
    },
    tokens_source="server",
)
