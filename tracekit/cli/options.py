"""Options that several commands share, so that one idea has one name."""

from pathlib import Path
from typing import Annotated

import typer

from tracekit.analysis import GROUPINGS

FORMS = "Other forms"

By = Annotated[
    str | None,
    typer.Option(metavar="WHAT", help=f"Split by one of {', '.join(GROUPINGS)}.", autocompletion=lambda: GROUPINGS),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the output, if tracekit wrote it.")]
GpuCost = Annotated[
    float | None,
    typer.Option(metavar="PRICE", help="The price of one GPU for an hour. Gives the cost of tokens and requests."),
]
Gpus = Annotated[
    int | None, typer.Option(metavar="N", help="How many GPUs serve the load, for figures per GPU and costs.")
]
Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write charts that open offline.", rich_help_panel=FORMS)
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.", rich_help_panel=FORMS)]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown.", rich_help_panel=FORMS)]
Slos = Annotated[
    list[str] | None,
    typer.Option("--slo", metavar="SLO", help="'ttft_p99<500ms' bounds the run, 'tpot<40ms' each request. Repeatable."),
]
