"""The calling process during a run. All that can block is here: the trace, the disk and /metrics."""
