"""tracekit explain"""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.options import FORMS, Force, Json, Markdown
from tracekit.common.errors import InputError
from tracekit.common.terminal import notice


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    request: Annotated[int | None, typer.Option(metavar="ID", help="Tell this one request's story.")] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="Explain the requests due from this run time on.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="Explain the requests due before this run time.")
    ] = None,
    perfetto: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write a timeline that Perfetto opens.", rich_help_panel=FORMS),
    ] = None,
    markdown: Markdown = False,
    json: Json = False,
    force: Force = False,
) -> None:
    """Say why the slow requests were slow, from the engine's steps as their chunks show them.

    Example: tracekit explain runs/first --from 80s --to 100s
    """
    from tracekit.analysis.render.view import print_view
    from tracekit.jobs.explain import explain

    if json and markdown:
        raise InputError("--json and --markdown each take all of standard output. Choose one.")
    result = explain(run, request=request, start=start, end=end, perfetto=perfetto, force=force)
    if json or markdown:
        print(result.to_json() if json else result.to_markdown().rstrip())
    else:
        print_view(result.view)
    if perfetto:
        notice(f"Wrote {perfetto}. Open it at ui.perfetto.dev.")
    elif not (json or markdown) and request is None and (slowest := result.figures["slowest"]):
        notice(f"\nNext: --request {slowest[0]['id']} tells one request's story, and --perfetto FILE draws the steps.")
