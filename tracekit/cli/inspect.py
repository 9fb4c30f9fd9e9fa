"""tracekit inspect"""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

import tracekit
from tracekit.cli.options import Force, Html, Json
from tracekit.common.terminal import notice


def command(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="The trace to check and describe.")],
    session: Annotated[str | None, typer.Option(metavar="ID", help="Print this one session, as a tree.")] = None,
    html: Html = None,
    as_json: Json = False,
    force: Force = False,
) -> None:
    """Check a trace, and show its rate, lengths, turns and the cache that it wants.

    Example: tracekit inspect trace.parquet --html workload.html
    """
    from tracekit.analysis.inspect.view import tree_text, workload_view
    from tracekit.analysis.render.view import print_view

    figures = tracekit.inspect(trace, session=session, html=html, force=force)
    if as_json:
        print(json.dumps(figures, indent=2))
    elif session is not None:
        print(tree_text(figures["tree"]))
    else:
        print_view(workload_view(figures))
        path, longest = shlex.quote(str(trace)), shlex.quote(figures["longest_session"])
        notice(f"\nNext: tracekit replay {path} --url URL")
        if figures["turns"]["max"] > 1:
            notice(f"Its longest session: tracekit inspect {path} --session {longest}")
    if html:
        notice(f"Wrote {html}. Open it in a browser.")
