"""The fields of a log's row, and the names under which each is found unasked. Case and punctuation do not count."""

MOMENTS = ("arrival", "first_token", "end")
SPANS = ("duration", "ttft", "think")
COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "block_size")
TEXTS = ("body", "messages", "prompt")  # any of them can stand for the prompt's length
VERBATIM = (*TEXTS, "options", "reply")

_USUAL_NAMES = {
    "arrival": "arrival arrival_ns arrival_ms arrival_time timestamp timestamp_ms start_time ts time created_at",
    "input_tokens": "input_tokens prompt_tokens input_length usage.input_tokens usage.prompt_tokens tokens_prompt"
    " input_toks",
    "output_tokens": "output_tokens completion_tokens output_length usage.output_tokens usage.completion_tokens"
    " tokens_completion output_toks",
    "cached_tokens": "cached_tokens usage.prompt_tokens_details.cached_tokens tokens_cached",
    "session": "session session_id conversation_id",
    "parent_session": "parent_session parent_session_id",
    "id": "request_id id",
    "parent": "parent",
    "group": "group tenant",
    "api": "api",
    "model": "model model_name",
    "status": "status status_code http_status",
    "cache_hit": "cache_hit cache_status",
    "duration": "duration_ns duration_ms duration_s latency_ms latency_s",
    "ttft": "ttft_ns ttft_ms ttft_s",
    "think": "think_ns think_ms think_s",
    "end": "end_time",
    "first_token": "first_token_time",
    "hash_ids": "hash_ids",
    "block_size": "block_size",
    "body": "body request_body",
    "messages": "messages",
    "prompt": "prompt",
    "options": "model_parameters",
    "reply": "reply response response_body",
}
USUAL_NAMES = {field: tuple(names.split()) for field, names in _USUAL_NAMES.items()}
