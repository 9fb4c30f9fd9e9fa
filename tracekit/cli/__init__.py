"""The command line. Each command is a thin shell over a function of `tracekit`, imported only when it runs."""

from importlib import import_module
from typing import Annotated

import typer

from tracekit import __version__
from tracekit.cli.config import with_config
from tracekit.cli.help import Command, CommandGroup

_COMMANDS = {
    "Make a trace": ["record", "import_", "transform", "anonymize", "inspect", "export"],
    "Put load on a server": ["replay", "sweep", "serve"],
    "Predict a server": ["fit"],
    "Read the results": ["report", "explain", "compare"],
}

app = typer.Typer(
    cls=CommandGroup,
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Example: tracekit record && tracekit replay trace.parquet --speed 2x",
)
for _panel, _names in _COMMANDS.items():
    for _name in _names:
        _module = import_module(f"tracekit.cli.{_name}")
        app.command(_name.rstrip("_"), cls=Command, rich_help_panel=_panel)(with_config(_module.command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tracekit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Record LLM traffic, replay it with its timing, and find out what a server will do under it."""
