"""The recording proxy, and the process that turns what it saw into a journal."""
