"""tracekit sweep"""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import tracekit
from tracekit.cli.options import Force, GpuCost, Gpus, Html, Json, Slos
from tracekit.cli.replay_options import with_replay_options
from tracekit.common.terminal import notice


@with_replay_options("salt")
def command(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="A trace's Parquet file.")],
    slo: Slos = None,
    by: Annotated[
        Literal["scale", "speed", "concurrency", "replicas"],
        typer.Option(
            metavar="WHAT",
            help="Raise scale, speed or concurrency, or find the fewest replicas of a --twin. The option of that name "
            "sets the start.",
        ),
    ] = "scale",
    levels: Annotated[str | None, typer.Option(metavar="1,2,4,8", help="Run these steps, with no search.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FOLDER",
            help="The sweep's folder, or an unfinished one. Default: a new one in runs/.",
        ),
    ] = None,
    gpus: Gpus = None,
    gpu_cost: GpuCost = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say how long it may take, and send nothing.")] = False,
    html: Html = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Find the highest load that is not overloaded and meets the SLOs.

    Example: tracekit sweep trace.parquet --url localhost:8000 --slo 'ttft_p99<500ms'
    """
    from tracekit.analysis.render.view import print_view
    from tracekit.jobs.sweep import plan_sweep

    if dry_run:
        plan = plan_sweep(trace, slo=slo, by=by, levels=levels, **options)
        if json:
            print(plan.to_json())
        else:
            print_view(plan.view)
        return

    result = tracekit.sweep(
        trace,
        slo=slo,
        by=by,
        levels=levels,
        gpus=gpus,
        gpu_cost=gpu_cost,
        output=output,
        html=html,
        force=force,
        progress=True,
        **options,
    )
    if json:
        print(result.to_json())
    else:
        print_view(result.view)
    if result.figures["finished"]:
        step = result.figures["best_step"] or result.figures["steps"][0]
        if html:
            notice(f"Wrote {html}. Open it in a browser.")
        notice(f"\nNext: tracekit report {shlex.quote(step['run'])}")
    raise typer.Exit(result.exit_status)
