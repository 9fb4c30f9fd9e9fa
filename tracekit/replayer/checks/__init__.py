"""Checks a run's replies once it is over: tool calls, structured output and text. The results are stored in the run."""
