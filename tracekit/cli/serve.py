"""tracekit serve"""

from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from tracekit.sim.faults import KINDS
from tracekit.sim.spec import Hardware


def _engine(text: str, default: object) -> Any:
    return typer.Option(help=text, metavar="N", show_default=str(default), rich_help_panel="Engine")


def command(
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    twin: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='Behave as this twin from "tracekit fit".', rich_help_panel="Engine"),
    ] = None,
    cache_tokens: Annotated[
        int | None, _engine("KV cache, for running requests and prefixes.", Hardware.cache_tokens)
    ] = None,
    context_tokens: Annotated[
        int | None, _engine("The longest prompt and reply together.", Hardware.context_tokens)
    ] = None,
    batch_size: Annotated[
        int | None, _engine("Requests that run at once. The rest queue.", Hardware.batch_size)
    ] = None,
    prefill_chunk: Annotated[int | None, _engine("Prompt tokens in one step.", Hardware.prefill_chunk)] = None,
    prefill_speed: Annotated[float | None, _engine("Uncached prompt tokens/s.", Hardware.prefill_speed)] = None,
    decode_speed: Annotated[
        float | None, _engine("Tokens/s of a request that runs alone.", Hardware.decode_speed)
    ] = None,
    context_speed: Annotated[float | None, _engine("Tokens/s at which a step reads its context.", "no cost")] = None,
    prefill_first: Annotated[
        bool | None,
        typer.Option("--prefill-first", help="Pause decoding for prefills, as SGLang does.", rich_help_panel="Engine"),
    ] = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND=RATE",
            help=f"Fail this share of requests. Repeatable. Kinds: {', '.join(KINDS)}.",
            rich_help_panel="Faults",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides which requests fail.", rich_help_panel="Faults")] = 0,
) -> None:
    """Run the simulated LLM server, which needs no GPU and no model.

    Example: tracekit serve --port 8000 --cache-tokens 100000 --fault 429=0.02
    """
    tracekit.serve(**{**locals(), "fault": fault or ()})
