"""Record LLM traffic, replay it with its timing, and find out what a server will do under it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracekit.common.errors import InputError as InputError
    from tracekit.common.errors import TracekitError as TracekitError
    from tracekit.jobs.anonymize import anonymize as anonymize
    from tracekit.jobs.compare import compare as compare
    from tracekit.jobs.explain import explain as explain
    from tracekit.jobs.export import export as export
    from tracekit.jobs.fit import fit as fit
    from tracekit.jobs.import_trace import import_trace as import_trace
    from tracekit.jobs.inspect import inspect as inspect
    from tracekit.jobs.record import record as record
    from tracekit.jobs.replay import dry_run as dry_run
    from tracekit.jobs.replay import replay as replay
    from tracekit.jobs.report import load_run as load_run
    from tracekit.jobs.report import report as report
    from tracekit.jobs.serve import serve as serve
    from tracekit.jobs.sweep import sweep as sweep
    from tracekit.jobs.transform import transform as transform
    from tracekit.jobs.workload import workload_of as workload_of
    from tracekit.replayer.options import ReplayOptions as ReplayOptions
    from tracekit.trace.read import read_trace as read_trace

__version__ = "0.1.0"

# Imported on first use, so that `tracekit --help` does not wait for polars.
_HOMES = {
    "InputError": "common.errors",
    "ReplayOptions": "replayer.options",
    "TracekitError": "common.errors",
    "anonymize": "jobs.anonymize",
    "compare": "jobs.compare",
    "dry_run": "jobs.replay",
    "explain": "jobs.explain",
    "export": "jobs.export",
    "fit": "jobs.fit",
    "import_trace": "jobs.import_trace",
    "inspect": "jobs.inspect",
    "load_run": "jobs.report",
    "read_trace": "trace.read",
    "record": "jobs.record",
    "replay": "jobs.replay",
    "report": "jobs.report",
    "serve": "jobs.serve",
    "sweep": "jobs.sweep",
    "transform": "jobs.transform",
    "workload_of": "jobs.workload",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracekit' has no attribute {name!r}")
    return getattr(import_module(f"tracekit.{_HOMES[name]}"), name)
