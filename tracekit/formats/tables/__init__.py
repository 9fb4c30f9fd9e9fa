"""Logs with one row for each request: reading the table, choosing its columns, and checking its values."""
