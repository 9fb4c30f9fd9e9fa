import json as json_text
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tracekit.cli.options import Force, Json, Slos
from tracekit.cli.replay_options import with_replay_options
from tracekit.common.errors import InputError
from tracekit.common.terminal import notice

_BODY_CHARS = 4000


@with_replay_options()
def command(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="A trace's Parquet file.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FOLDER", help="The run's folder. Default: a new one in runs/."),
    ] = None,
    force: Force = False,
    json: Json = False,
    slo: Slos = None,
    repeat: Annotated[int | None, typer.Option(metavar="N", help="Make N runs, each with its own salt.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be sent, and send nothing.")] = False,
    **options: Any,
) -> None:
    """Replay a trace with its timing, log every chunk, and print the report.

    Example: tracekit replay trace.parquet --url localhost:8000 --speed 2x
    """
    from tracekit.cli.report import show
    from tracekit.jobs import replay as job
    from tracekit.run.read import open_run

    if dry_run:
        described = job.dry_run(trace, **options)
        try:
            print(json_text.dumps(described) if json else _in_words(described))
        except RecursionError:
            raise InputError(f"{trace}: the first body nests too deep to print. It can still be replayed.") from None
        return
    late_status = 0
    try:
        result = job.replay(trace, output=output, force=force, slo=slo or (), repeat=repeat, progress=True, **options)
    except job.InterruptAfterRuns as interrupt:
        result, late_status = interrupt.reports, 130
    reports = result if isinstance(result, list) else [result]
    if json and repeat:
        print(json_text.dumps({"runs": [report.to_dict() for report in reports]}))
    else:
        for report in reports:
            show(report, json)
            if not json:
                print(flush=True)
    info = open_run(reports[-1].path).info
    if info.error:
        notice(f"error: {info.error}")
    if len(reports) > 1:
        notice(f"Next: tracekit compare {shlex.quote(str(reports[-1].path.parent))} OTHER_RUNS")
    else:
        notice(f"Next: tracekit report {shlex.quote(str(reports[-1].path))} --html report.html")
    statuses = {"complete": max(report.exit_status for report in reports), "interrupted": 130, "bad_trace": 2}
    raise typer.Exit(late_status or statuses.get("complete" if info.ended == "duration" else info.ended, 1))


def _in_words(described: dict[str, Any]) -> str:
    body, paced = json_text.dumps(described["first_body"]), described["duration_s"] is not None
    rest = (
        f" ... and {len(body) - _BODY_CHARS:,} more characters, which --json prints" if len(body) > _BODY_CHARS else ""
    )
    lines = [
        f"Requests:   {described['requests']:,}",
        f"Tokens:     {described['input_tokens']:,} in, {described['output_tokens']:,} out",
        f"Duration:   {described['duration_s']:,.1f} s to the last arrival"
        if paced
        else "Duration:   set by the server",
        f"Peak rate:  {described['peak_requests_per_s']:,} requests/s" if paced else "Peak rate:  set by the server",
        f"First body: POST {described['first_route']}",
        body[:_BODY_CHARS] + rest,
    ]
    return "\n".join(lines)
