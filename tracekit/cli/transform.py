"""tracekit transform"""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from tracekit.cli.options import Force
from tracekit.common.terminal import notice


def _choose(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Choose requests")


def _reshape(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Change the load")


def command(
    traces: Annotated[
        list[Path], typer.Argument(metavar="TRACE", help="The traces to read. Several are merged, on one clock.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The new trace.")] = Path(
        "transformed.parquet"
    ),
    start: Annotated[str | None, _choose("TIME", "Start here, such as 10m into the trace.", "--from")] = None,
    end: Annotated[str | None, _choose("TIME", "Stop here.", "--to")] = None,
    lead_in: Annotated[str | None, _choose("TIME", "Keep this much before --from, unmeasured, as a warm-up.")] = None,
    group: Annotated[list[str] | None, _choose("NAME", "Only this group. Repeatable.")] = None,
    model: Annotated[list[str] | None, _choose("NAME", "Only requests to this model. Repeatable.")] = None,
    max_context: Annotated[int | None, _choose("N", "Leave out requests with more tokens in prompt and reply.")] = None,
    sample: Annotated[str | None, _choose("SHARE", "This share of the conversations, such as 10%.")] = None,
    max_gap: Annotated[str | None, _reshape("TIME", "Shorten longer gaps between arrivals to this.")] = None,
    scale: Annotated[str | None, _reshape("FACTOR", "This many times the users, such as 3x or 0.5x.")] = None,
    laps: Annotated[int | None, _reshape("N", "Play it N times in a row, with new users each time.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides what --sample and --scale pick.")] = 0,
    force: Force = False,
) -> None:
    """Slice, sample, merge or scale traces. Options apply in the order listed.

    Example: tracekit transform trace.parquet --from 20m --to 30m --lead-in 5m --scale 3x -o peak.parquet
    """
    path = tracekit.transform(**locals())
    notice(f"Next: tracekit inspect {shlex.quote(str(path))}")
