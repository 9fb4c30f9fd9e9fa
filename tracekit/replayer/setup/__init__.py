"""All that comes before a run: checking the trace and the server, probing, and priming."""
