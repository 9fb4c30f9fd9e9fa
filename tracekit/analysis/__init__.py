"""From a run to a decision: metrics, verdicts, comparisons and their views."""

# Here, so that --help can list them without loading polars.
GROUPINGS = ("group", "turn", "input-length", "uncached-length", "model", "url", "replica")
