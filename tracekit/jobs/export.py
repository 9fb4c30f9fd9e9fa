"""Writes a trace in a form that other tools read."""

from os import PathLike
from pathlib import Path

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TOKENS
from tracekit.common.outputs import StrPath, claim, whole_file
from tracekit.formats import jsonl
from tracekit.formats.published import mooncake
from tracekit.trace.read import Trace, TraceSource

_FORMATS = ("mooncake", "jsonl")


def export(
    trace: TraceSource, output: StrPath | None = None, *, format: str, block_size: int = 512, force: bool = False
) -> Path:
    """Write `mooncake` (lengths and hash ids of `block_size` tokens) or `jsonl` (whole bodies), and give its path.

    Without `output`, the file is named after the trace, in the current folder.
    """
    if format not in _FORMATS:
        raise InputError(f"--format: {format!r} is not one of {', '.join(_FORMATS)}.")
    if not 1 <= block_size <= MAX_TOKENS:
        raise InputError(f"--block-size must be from 1 to {MAX_TOKENS:,}.")
    inputs = [Path(trace)] if isinstance(trace, str | PathLike) else []
    name = inputs[0].stem if inputs else "trace"
    output = output or (f"{name}.jsonl" if format == "jsonl" else f"{name}.{format}.jsonl")
    with claim(output, force=force, ours=_is_export, inputs=inputs) as path:
        opened = Trace(trace)
        opened.check_prompts()
        has_text = format == "jsonl" and not opened.columns("options").drop_nulls().head(1).collect().is_empty()
        lines = jsonl.write(opened) if format == "jsonl" else mooncake.write(opened, block_size)
        with whole_file(path, private=has_text) as partial, partial.open("wb") as file:
            file.writelines(line + b"\n" for line in lines)
            if not file.tell():
                raise InputError(f"{opened.name} has no request that a replay would send.")
    return path


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(64).startswith((jsonl.OPENING, mooncake.OPENING))
