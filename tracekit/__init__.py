"""Record LLM traffic, replay it with its timing, and find out what a server will do under it."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `tracekit --help` does not wait for polars.
_HOMES = {
    "InputError": "errors",
    "ReplayOptions": "replayer.options",
    "TracekitError": "errors",
    "anonymize": "jobs.anonymize",
    "compare": "jobs.compare",
    "dry_run": "jobs.replay",
    "export": "jobs.export",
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
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracekit' has no attribute {name!r}")
    return getattr(import_module(f"tracekit.{_HOMES[name]}"), name)
