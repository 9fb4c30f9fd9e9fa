"""tracekit import"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tracekit.cli.options import Force
from tracekit.common.terminal import notice

_LOGS, _TIMES = "Reading a log", "Arrivals and conversations"


def command(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="CSV, JSON or Parquet, or a folder; gzip and zstd too.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The trace to write.")] = Path(
        "trace.parquet"
    ),
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="pcap, claude-code, codex, otel, langfuse, litellm, openrouter, har, dynamo, aiperf, mooncake, azure,"
            " vidur, burstgpt, bailian, weka, tracelab, batch, conversations, jsonl, journal, or log for any other"
            " table. Default: told from the content.",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=NAME",
            help="The column, path or SQL expression for arrival, input_tokens, output_tokens, session, model, prompt"
            " and more. Repeatable.",
            rich_help_panel=_LOGS,
        ),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(metavar="SQL", help="Keep only these rows, as in \"role = 'assistant'\".", rich_help_panel=_LOGS),
    ] = None,
    rows: Annotated[
        str | None, typer.Option(metavar="PATH", help="The nested list that holds the rows.", rich_help_panel=_LOGS)
    ] = None,
    time_unit: Annotated[
        str | None,
        typer.Option(metavar="UNIT", help="Of times that are numbers: s, ms, us or ns.", rich_help_panel=_LOGS),
    ] = None,
    time_format: Annotated[
        str | None,
        typer.Option(metavar="FORM", help="Of dates, such as '%d/%m/%Y %H:%M:%S'.", rich_help_panel=_LOGS),
    ] = None,
    block_size: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens that one hash id stands for.", rich_help_panel=_LOGS)
    ] = None,
    spread: Annotated[
        bool, typer.Option("--spread", help="Spread requests over a coarse clock's ticks.", rich_help_panel=_TIMES)
    ] = False,
    rate: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="Start the sessions at random, to make N requests/s. 1 for a source without times.",
            rich_help_panel=_TIMES,
        ),
    ] = None,
    think_time: Annotated[
        str, typer.Option(metavar="TIME", help="Mean pause before a user's next turn.", rich_help_panel=_TIMES)
    ] = "5s",
    output_tokens: Annotated[
        int, typer.Option(metavar="N", help="Length of a reply that a conversation lacks.", rich_help_panel=_TIMES)
    ] = 256,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE", help="Counts text that has no counts, in place of a guess.", rich_help_panel=_TIMES
        ),
    ] = None,
    run: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Of a packet capture: also write its traffic as a run.")
    ] = None,
    replica_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --run: a reply's header that names the replica.")
    ] = None,
    no_text: Annotated[bool, typer.Option("--no-text", help="Keep no text, as after anonymize.")] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="One seed gives one trace.", rich_help_panel=_TIMES)] = 0,
    force: Force = False,
) -> None:
    """Make a trace from other tools' traces, logs, conversations or packet captures.

    Example: tracekit import gateway.csv --column arrival=ts --time-unit ms
    """
    from tracekit.jobs.import_trace import import_trace

    imported = import_trace(
        files,
        output,
        format=format,
        column=column or (),
        where=where,
        rows=rows,
        time_unit=time_unit,
        time_format=time_format,
        block_size=block_size,
        spread=spread,
        rate=rate,
        think_time=think_time,
        output_tokens=output_tokens,
        tokenizer=tokenizer,
        no_text=no_text,
        run=run,
        replica_header=replica_header,
        seed=seed,
        force=force,
    )
    notice(imported)
    notice(f"Next: tracekit inspect {shlex.quote(str(output))}")
