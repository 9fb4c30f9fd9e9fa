"""The parts of `record` for live traffic: through the proxy or from the wire, into a trace and a run."""
