"""The columns of a trace: one row per request, in arrival order. Unknown is null."""

import pyarrow as pa

from tracekit.common.columns import column
from tracekit.wire.apis import APIS, DEFAULT_API

FORMAT_VERSION = 1
METADATA_KEY = b"tracekit"  # its value is JSON: {"format_version": 1, "origin": {...}}

STATUSES = ("ok", "failed", "cancelled", "rejected", "retried")
NOT_REPLAYED = ("rejected", "retried")
FEATURE_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta")  # a body can be refused without them

_INT, _TEXT = pa.int64(), pa.large_string()

BLOCK = pa.struct(
    [
        column("id", _INT, "Stands for the whole prefix up to and including this block."),
        column("tokens", _INT, "Its length. The blocks of a whole prompt add up to input_tokens."),
    ]
)

MESSAGE = pa.struct(
    [
        column("role", _TEXT, "system, user, assistant or tool; with text, whatever was sent."),
        column("json", _TEXT, "With text: the message as it was sent."),
        column("blocks", pa.large_list(BLOCK), "Without text: what it is made of."),
        column("reply_to", _INT, "The request whose reply this message echoes. Live history replaces only these."),
    ]
)

COLUMNS = pa.schema(
    [
        column("id", _INT, "Unique in the trace. Where absent, the row number."),
        column("arrival_ns", _INT, "Time since the trace began."),
        column("interarrival_ns", _INT, "Time since the row before. Read only where arrival_ns is absent."),
        column("session", _TEXT, "The conversation, with its branches and sub-agents. Where absent, from parents."),
        column("group", _TEXT, "Tenant or workload class."),
        column("parents", pa.large_list(_INT), "Requests that must end first. Timing only."),
        column("think_ns", _INT, "Pause between the last parent's end and this request."),
        column("api", _TEXT, f"One of {', '.join(APIS)}. Where absent, {DEFAULT_API.name}."),
        column("model", _TEXT, "The model asked for."),
        column("input_tokens", _INT, "The whole prompt, history and template included."),
        column("output_tokens", _INT, "The reply."),
        column("tokens_source", _TEXT, "Where those counts came from: server, file or estimate."),
        column("status", _TEXT, "As recorded: ok, failed, cancelled; or rejected, retried, which are not replayed."),
        column("ttft_ns", _INT, "As recorded."),
        column("duration_ns", _INT, "As recorded."),
        column("cached_tokens", _INT, "As recorded."),
        column("measured", pa.bool_(), "False for a lead-in that only warms the cache. Where absent, true."),
        column("base", _INT, "An earlier row of the same session, whose messages this prompt begins with."),
        column("keep", _INT, "How many of the base's messages are kept. Null: all of them."),
        column("added", pa.large_list(MESSAGE), "The messages after those. Null: generated from input_tokens."),
        column("tools", _TEXT, "With text: the body's tools, as JSON."),
        column("options", _TEXT, "With text: the rest of the body, as JSON. A row has text if this is not null."),
        column("reply", _TEXT, "With text: the reply, as a JSON list of messages."),
        column("headers", _TEXT, "With text: the headers that choose API features, such as anthropic-beta, as JSON."),
    ]
)
