"""tracekit serve"""

from typing import Annotated, Any

import typer

import tracekit
from tracekit.sim.engine import Hardware
from tracekit.sim.faults import KINDS


def _engine(text: str) -> Any:
    return typer.Option(help=text, metavar="N", rich_help_panel="Engine")


def command(
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    cache_tokens: Annotated[int, _engine("KV cache, for running requests and prefixes.")] = Hardware.cache_tokens,
    context_tokens: Annotated[int, _engine("The longest prompt and reply together.")] = Hardware.context_tokens,
    batch_size: Annotated[int, _engine("Requests that run at once. The rest queue.")] = Hardware.batch_size,
    prefill_chunk: Annotated[int, _engine("Prompt tokens in one step.")] = Hardware.prefill_chunk,
    prefill_speed: Annotated[float, _engine("Uncached prompt tokens/s.")] = Hardware.prefill_speed,
    decode_speed: Annotated[float, _engine("Tokens/s of a request that runs alone.")] = Hardware.decode_speed,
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
