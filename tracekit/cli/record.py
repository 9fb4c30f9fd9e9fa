"""tracekit record"""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from tracekit.cli.options import Force
from tracekit.common.errors import InputError
from tracekit.common.terminal import notice

_PRESETS = "chat, agent, rag, document-qa, long-context, batch"


def _live(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Live traffic")


def _synthetic(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Synthetic workload")


def command(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="A program to run with its SDKs pointed at the recorder."),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The trace.")] = Path("trace.parquet"),
    duration: Annotated[str | None, typer.Option(metavar="TIME", help="The trace's length, such as 10m.")] = None,
    force: Force = False,
    upstream: Annotated[
        list[str] | None, _live("URL", "The server to forward to. Also embeddings=URL, rerank=URL.")
    ] = None,
    sniff: Annotated[
        str | None, _live("PORT|-", "Listen to this port's packets, with no proxy; - reads them from a pipe.")
    ] = None,
    run: Annotated[
        Path | None, _live("FOLDER", "Also write the traffic as a run, for report, explain and fit.")
    ] = None,
    port: Annotated[int | None, _live("N", "Where to listen: 8700, or with a command any free port.")] = None,
    host: Annotated[str | None, _live("ADDRESS", "Listen here rather than on 127.0.0.1.")] = None,
    max_requests: Annotated[int | None, _live("N", "Stop after recording this many.")] = None,
    sample: Annotated[str | None, _live("SHARE", "Record this share of the sessions, such as 10%.")] = None,
    session_header: Annotated[str | None, _live("NAME", "A header of your own that names the session.")] = None,
    replica_header: Annotated[str | None, _live("NAME", "With --run: a reply's header that names the replica.")] = None,
    add_usage: Annotated[bool, _live(None, "Ask for token counts where the app does not.", "--add-usage")] = False,
    no_text: Annotated[bool, _live(None, "Let no text, name or id reach the disk.", "--no-text")] = False,
    workload: Annotated[str | None, _synthetic("NAME|FILE", f"{_PRESETS}, or a TOML file.")] = None,
    sessions: Annotated[int | None, _synthetic("N", "This many whole conversations.")] = None,
    rate: Annotated[float | None, _synthetic("N", "Requests a second, later turns included.")] = None,
    turns: Annotated[str | None, _synthetic("N", "Turns in a conversation: 5, 2..9 or 5+-2.")] = None,
    input_tokens: Annotated[str | None, _synthetic("N", "The whole first prompt: 500, 100..900 or 500+-200.")] = None,
    output_tokens: Annotated[str | None, _synthetic("N", "Each reply, written the same way.")] = None,
    seed: Annotated[int | None, _synthetic("N", "The same seed gives the same trace. Default: 0.")] = None,
    print_workload: Annotated[bool, _synthetic(None, "Print the preset's TOML, to edit.", "--print-workload")] = False,
) -> None:
    """Record live traffic, through a proxy or from its packets, or write a synthetic workload.

    Example: tracekit record --upstream localhost:8000 -- python app.py

    Example: tracekit record --sniff 8000 --duration 5m --no-text --run production

    Example: tracekit record --workload agent --sessions 50
    """
    options = {**locals(), "command": command or ()}
    if options.pop("print_workload"):
        from tracekit.workloads import preset_text

        if upstream or sniff:
            raise InputError("--print-workload is for synthetic workloads. Leave out --upstream and --sniff.")
        print(preset_text(workload or "chat"), end="")
        return
    path = shlex.quote(str(tracekit.record(**options)))
    about_the_run = f"tracekit report {shlex.quote(str(run))}, " if run else ""
    notice(f"Next: {about_the_run}tracekit inspect {path}, or tracekit replay {path}")
