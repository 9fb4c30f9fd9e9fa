"""A sweep's folder: one run for each step, and sweep.json, by which an unfinished sweep goes on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from tracekit.analysis.sweep.figures import SweepFigures
from tracekit.common.errors import InputError
from tracekit.common.outputs import whole_file, whole_folder
from tracekit.run.write import is_run

KINDS = ("scale", "speed", "concurrency", "replicas")
_FORMAT = "tracekit-sweep"
_OWN_NAME = re.compile(rf"\.?(sweep\.json|({'|'.join(KINDS)})-[\d.e+-]+)(\.lock|\.partial)?")


def is_sweep(path: Path) -> bool:
    state = path / "sweep.json"
    if not state.is_file() or _FORMAT.encode() not in state.read_bytes():
        return False
    # A step that was killed as it began has no run.json yet.
    begun = [entry for entry in path.glob("[!.]*") if entry.is_dir() and any(entry.glob("[!.]*"))]
    return all(_OWN_NAME.fullmatch(entry.name) for entry in path.iterdir()) and all(map(is_run, begun))


def can_resume(folder: Path, settings: dict[str, Any], defaults: dict[str, Any]) -> bool:
    """An option that did not exist when the sweep began had its default."""
    try:
        state = orjson.loads((folder / "sweep.json").read_bytes())
        if state["result"] is not None:
            return False
        stored = defaults | state["settings"]
        changed = [name.removesuffix("_ns") for name in settings if stored.get(name) != settings[name]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
    if changed:
        raise InputError(f"{folder} is a sweep with another {changed[0]}. Name another with -o, or add --force.")
    return True


@contextmanager
def begun_sweep(folder: Path, settings: dict[str, Any]) -> Iterator[Path]:
    with whole_folder(folder) as new:
        write_state(new, settings, None)
        yield new


def write_state(folder: Path, settings: dict[str, Any], result: SweepFigures | None) -> None:
    state = {"format": _FORMAT, "settings": settings, "result": result}
    with whole_file(folder / "sweep.json") as partial:
        partial.write_bytes(orjson.dumps(state, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY))
