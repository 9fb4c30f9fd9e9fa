"""The trace's file format: its schema, reading, writing and validation, and its graph."""
