"""Sizes well above real use. Input past one is refused quickly, before it can use up memory or time."""

MAX_TOKENS = 20_000_000  # in one prompt or one reply
MAX_TIME_NS = 10 * 365 * 86_400 * 10**9  # any time in a trace or an option
MAX_EVENT_BYTES = 64 << 20  # one SSE event, or one reply that is not streamed
MAX_BODY_BYTES = 256 << 20  # one request body, or all of one streamed reply
MAX_DECOMPRESSED_BYTES = 16 << 30  # one imported file
MAX_REQUESTS = 20_000_000  # generated or copied in one go
