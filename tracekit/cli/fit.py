"""tracekit fit"""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from tracekit.cli.options import Force, Json
from tracekit.cli.replay_options import with_replay_options
from tracekit.common.terminal import notice
from tracekit.replayer.options import ReplayOptions

_HOW_TO_REACH_IT = ("model", "api", "server", "api_key_env", "header", "ca_file", "insecure", "metrics_url")


@with_replay_options(*(option.name for option in fields(ReplayOptions) if option.name not in _HOW_TO_REACH_IT))
def command(
    runs: Annotated[list[Path] | None, typer.Argument(metavar="RUN...", help="Run folders of one server.")] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="First load this server for up to 3 minutes.", rich_help_panel="Server"
        ),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The twin.")] = Path("twin.json"),
    force: Force = False,
    json: Json = False,
    **server: Any,
) -> None:
    """Learn a twin of a server from its runs, to predict other loads without it.

    Example: tracekit fit runs/baseline -o twin.json
    """
    from tracekit.analysis.render.view import print_view

    given = {name: value for name, value in server.items() if value}
    fitted = tracekit.fit(*runs or (), url=url, output=output, force=force, progress=True, **given)
    if json:
        print(fitted.to_json())
    else:
        print_view(fitted.view)
    notice(f"Next: tracekit replay TRACE --twin {shlex.quote(str(output))} --replicas 2")
