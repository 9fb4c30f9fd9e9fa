"""tracekit export"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.options import Force
from tracekit.common.terminal import notice


def command(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="The trace to read.")],
    format: Annotated[
        str, typer.Option(metavar="NAME", help="mooncake (lengths and hash ids) or jsonl (whole request bodies).")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The file to write. Default: named after the trace."),
    ] = None,
    block_size: Annotated[int, typer.Option(metavar="N", help="Tokens that one hash id stands for.")] = 512,
    force: Force = False,
) -> None:
    """Write a trace as JSON Lines for other tools.

    Example: tracekit export trace.parquet --format mooncake -o mooncake.jsonl
    """
    from tracekit.jobs.export import export

    path = export(trace, output, format=format, block_size=block_size, force=force)
    quoted = shlex.quote(str(path))
    if format == "mooncake":
        notice(f"Wrote {path}. It has no sessions or parents, and leaves out requests that are not replayed.")
        options = f"--custom-dataset-type mooncake_trace --isl-block-size {block_size} --fixed-schedule"
        notice(f"Next: aiperf profile --input-file {quoted} {options} ...")
    else:
        notice(f"Wrote {path}.\nNext: tracekit import {quoted} makes a trace of it again.")
