"""From a run to a decision: metrics, verdicts, comparisons and their views."""
