"""The request traces of the Vidur simulator."""

from tracekit.formats.tables.log import Layout, has_numeric_times

LAYOUT = Layout(
    {"arrival": "arrived_at", "input_tokens": "num_prefill_tokens", "output_tokens": "num_decode_tokens"},
    time_unit="s",
    fits=has_numeric_times,
)
