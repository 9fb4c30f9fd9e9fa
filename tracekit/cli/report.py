"""tracekit report"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracekit.cli.options import FORMS, By, Force, GpuCost, Gpus, Html, Json, Markdown, Slos
from tracekit.common.errors import InputError
from tracekit.common.terminal import notice

if TYPE_CHECKING:
    from tracekit.jobs.report import Report

_FIGURES = "Figures"


def command(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN...", help="A folder that replay wrote. Several, or a folder of them, get a row each."
        ),
    ],
    slo: Slos = None,
    by: By = None,
    start: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="TIME", help="Only requests due from this run time on.", rich_help_panel=_FIGURES
        ),
    ] = None,
    end: Annotated[
        str | None,
        typer.Option("--to", metavar="TIME", help="Only requests due before this run time.", rich_help_panel=_FIGURES),
    ] = None,
    gpus: Gpus = None,
    gpu_cost: GpuCost = None,
    intervals: Annotated[
        bool,
        typer.Option("--intervals", help="Add how far each latency could be off by chance.", rich_help_panel=_FIGURES),
    ] = False,
    html: Html = None,
    with_text: Annotated[
        bool, typer.Option("--with-text", help="Put reply and error text into the --html page.", rich_help_panel=FORMS)
    ] = False,
    markdown: Markdown = False,
    csv: Annotated[
        bool,
        typer.Option(
            "--csv", help="Print a row for the run and one for each group, or for each run.", rich_help_panel=FORMS
        ),
    ] = False,
    json: Json = False,
    force: Force = False,
) -> None:
    """Say what a run's numbers mean: the verdict, latencies, throughput and SLOs.

    Example: tracekit report runs/first --slo 'ttft_p99<500ms' --by turn --html report.html

    Example: tracekit report runs --html history.html
    """
    from tracekit.jobs.report import History, report

    if json + markdown + csv > 1:
        raise InputError("--json, --markdown and --csv each take all of standard output. Choose one.")
    given: Any = runs[0] if len(runs) == 1 else runs
    result = report(
        given,
        slo=slo,
        by=by,
        start=start,
        end=end,
        gpus=gpus,
        gpu_cost=gpu_cost,
        intervals=intervals,
        html=html,
        with_text=with_text,
        force=force,
    )
    if markdown or csv:
        print(result.to_markdown() if markdown else result.to_csv(), end="")
    else:
        show(result, json)
    if html:
        notice(f"Wrote {html}. Open it in a browser.")
    elif isinstance(result, History) and not (json or markdown or csv):
        notice("\nNext: --html history.html draws each figure over time.")
    elif not (json or markdown or csv):
        notice("\nNext: --html report.html draws it, and --by turn or --by input-length splits it.")
    raise typer.Exit(result.exit_status)


def show(report: "Report", json: bool) -> None:
    from tracekit.analysis.render.view import print_view

    if json:
        print(report.to_json())
    else:
        print_view(report.view)
