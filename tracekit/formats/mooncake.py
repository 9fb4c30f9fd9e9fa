"""Mooncake: JSON Lines of lengths and hash ids. It states no sessions, so none are made up."""

from tracekit.formats.log import Layout

LAYOUT = Layout(
    {"arrival": "timestamp", "input_tokens": "input_length", "output_tokens": "output_length"},
    {"hash_ids": "hash_ids"},
    time_unit="ms",
)
