"""tracekit compare"""

from pathlib import Path
from typing import Annotated

import typer

import tracekit
from tracekit.cli.options import By, Force, GpuCost, Html, Json, Markdown
from tracekit.common.errors import InputError
from tracekit.common.terminal import notice

_JUDGING = "Judging"


def command(
    sides: Annotated[
        list[Path],
        typer.Argument(metavar="A B", help="Runs, folders from --repeat, or recorded traces. A is the baseline."),
    ],
    by: By = None,
    fail_if: Annotated[
        list[str] | None,
        typer.Option(metavar="CHANGE", help="Exit with 1 on 'ttft_p99>+10%'. Repeatable.", rich_help_panel=_JUDGING),
    ] = None,
    floor: Annotated[
        str | None,
        typer.Option(
            metavar="SHARE",
            help="Name no winner under this. Default: 10%, or 5% with three runs a side.",
            rich_help_panel=_JUDGING,
        ),
    ] = None,
    gpu_cost: GpuCost = None,
    gpus: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="How many GPUs --gpu-cost prices. Give it once, or once for each side."),
    ] = None,
    html: Html = None,
    markdown: Markdown = False,
    json: Json = False,
    force: Force = False,
) -> None:
    """Say whether B is better than A on the same trace, and how sure that is.

    Example: tracekit compare runs/before runs/after --fail-if 'ttft_p99>+10%'
    """
    from tracekit.analysis.render.view import print_view

    if json and markdown:
        raise InputError("--json and --markdown each take all of standard output. Choose one.")
    result = tracekit.compare(
        *sides, by=by, fail_if=fail_if, floor=floor, gpus=gpus or None, gpu_cost=gpu_cost, html=html, force=force
    )
    if json or markdown:
        print(result.to_json() if json else result.to_markdown().rstrip())
    else:
        print_view(result.view)
        if any(side["unit"] == "block" for side in result.figures["comparisons"]):
            notice("\nNext: replay --repeat 3 on each side measures the noise between runs.")
        elif not by:
            notice("\nNext: --by turn or --by input-length shows where a change comes from.")
    if html:
        notice(f"Wrote {html}. Open it in a browser.")
    raise typer.Exit(result.exit_status)
