"""Reads a workload: a preset, or a user's file."""

import re
import tomllib
from importlib.resources import files
from pathlib import Path

import msgspec

from tracekit.common.errors import InputError
from tracekit.common.outputs import StrPath
from tracekit.workloads.spec import Workload

PRESETS = ("chat", "agent", "rag", "document-qa", "long-context", "batch")

_MAX_FILE_BYTES = 1 << 20


def preset_text(name: str) -> str:
    """A preset's commented TOML, to copy and edit."""
    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. The presets are {', '.join(PRESETS)}.")
    return files("tracekit.workloads").joinpath("presets", f"{name}.toml").read_text(encoding="utf-8")


def load_workload(source: StrPath) -> Workload:
    try:
        text = preset_text(str(source)) if source in PRESETS else _file_text(Path(source))
        return msgspec.convert(tomllib.loads(text), Workload)
    except FileNotFoundError:
        raise InputError(f"--workload: {source} is not a file, nor one of the presets {', '.join(PRESETS)}.") from None
    except OSError as error:
        raise InputError(f"--workload: {source} cannot be read: {error.strerror}.") from None
    except msgspec.ValidationError as error:
        fault, place = re.fullmatch(r"(?s)(.*?)\.?(?: - at `\$\.(.*)`)?", str(error)).groups()  # type: ignore[union-attr]
        raise InputError(f"{source}: {f'{place}: ' if place else ''}{fault}.") from None
    except UnicodeError:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from None


def _file_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB, which is too large for a workload file.")
    return data.decode("utf-8-sig")
