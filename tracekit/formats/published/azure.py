"""Azure's LLM inference traces of 2023 and 2024."""

from tracekit.formats.tables.log import Layout

LAYOUT = Layout({"arrival": "TIMESTAMP", "input_tokens": "ContextTokens", "output_tokens": "GeneratedTokens"})
