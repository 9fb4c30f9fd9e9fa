"""Qwen-Bailian: like Mooncake, but in seconds, with small blocks, and with each request naming the turn before."""

from tracekit.formats import mooncake
from tracekit.formats.ingest.log import Layout

LAYOUT = Layout(
    {**mooncake.LAYOUT.required, "id": "chat_id", "parent": "parent_chat_id"},
    {"hash_ids": "hash_ids", "group": "type"},
    time_unit="s",
    block_size=16,
)
