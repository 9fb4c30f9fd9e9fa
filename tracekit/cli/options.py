"""Options that several commands share, so that one idea has one name."""

from typing import Annotated

import typer

Force = Annotated[bool, typer.Option("--force", help="Replace the output, if tracekit wrote it.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Slos = Annotated[
    list[str] | None,
    typer.Option("--slo", metavar="SLO", help="'ttft_p99<500ms' bounds the run, 'tpot<40ms' each request. Repeatable."),
]
