"""The trace: its format, its content, and what can be worked out from it."""
