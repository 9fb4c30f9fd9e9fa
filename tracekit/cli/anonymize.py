"""tracekit anonymize"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import tracekit
from tracekit.cli.options import Force
from tracekit.common.terminal import notice


def command(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="The trace to read. It stays as it is.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The trace to share.")] = Path(
        "anonymous.parquet"
    ),
    force: Force = False,
) -> None:
    """Remove all text, names and ids from a trace. Timing, lengths and prefix sharing stay.

    Example: tracekit anonymize trace.parquet -o shareable.parquet
    """
    path = tracekit.anonymize(trace, output, force=force)
    notice(f"\nNext: tracekit replay {shlex.quote(str(path))}")
