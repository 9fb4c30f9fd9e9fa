"""tracekit inspect"""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

import tracekit
from tracekit.cli.options import Force, Html, Json
from tracekit.common.errors import InputError
from tracekit.common.terminal import notice


def command(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="The trace to check and describe.")],
    session: Annotated[str | None, typer.Option(metavar="ID", help="Print this one session, as a tree.")] = None,
    kv_shape: Annotated[
        str | None,
        typer.Option(
            metavar="SHAPE",
            help="Give cache sizes in bytes too, for a model's config.json or LAYERSxKV_HEADSxHEAD_SIZE (32x8x128).",
        ),
    ] = None,
    print_workload: Annotated[
        bool, typer.Option("--print-workload", help="Print a workload file that makes traffic like the trace's.")
    ] = False,
    html: Html = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Check a trace, and show its rate, lengths, turns and the cache that it wants.

    Example: tracekit inspect trace.parquet --html workload.html
    """
    from tracekit.analysis.inspect.view import tree_text, workload_view
    from tracekit.analysis.render.view import print_view

    if print_workload:
        if session is not None or kv_shape or html or as_json:
            raise InputError("--print-workload prints a TOML file and nothing else. Leave out the other options.")
        description = tracekit.workload_of(trace)
        print(description, end="")
        for warning in description.warnings:
            notice(f"warning: {warning}")
        return
    if session is not None:
        found = tracekit.inspect(trace, session=session, html=html)
        print(json.dumps(found, indent=2) if as_json else tree_text(found["tree"]))
        return
    figures = tracekit.inspect(trace, kv_shape=kv_shape, html=html, force=force)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        print_view(workload_view(figures))
        path, longest = shlex.quote(str(trace)), shlex.quote(figures["longest_session"])
        notice(f"\nNext: tracekit replay {path} --url URL")
        if figures["sessions"] < figures["requests"]:
            notice(f"Its longest session: tracekit inspect {path} --session {longest}")
    if html:
        notice(f"Wrote {html}. Open it in a browser.")
