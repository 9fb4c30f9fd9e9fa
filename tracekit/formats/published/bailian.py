"""Qwen-Bailian: like Mooncake, but in seconds, with small blocks, and with each request naming the turn before."""

from tracekit.formats.published import mooncake
from tracekit.formats.tables.log import Layout, has_numeric_times

LAYOUT = Layout(
    {**mooncake.LAYOUT.required, "id": "chat_id", "parent": "parent_chat_id"},
    {"hash_ids": "hash_ids", "group": "type"},
    time_unit="s",
    fits=has_numeric_times,
    block_size=16,
)
