"""`inspect --print-workload`: a trace's statistics, as a workload file."""

from tracekit.trace.read import Trace, TraceSource
from tracekit.workloads.describe.description import WorkloadDescription, describe_workload


def workload_of(trace: TraceSource) -> WorkloadDescription:
    """The workload file that makes traffic like the trace's. It holds no text, name or single request."""
    return describe_workload(Trace(trace))
