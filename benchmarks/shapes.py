"""The replay loop under loads of different shapes, judged by the witness's clock.

python benchmarks/shapes.py [SHAPE...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from rig import TRACEKIT, certificate, errors, poisson, run_measured, show, witness


def chunks_per_second(rate):
    return poisson(rate / 200, 10)


def chains(sessions, turns, first_tokens, added_tokens, output_tokens, think_ms=0):
    """Sessions that start over two seconds, each turn after the last."""
    row = pl.int_range(sessions * turns)
    turn, session = row % turns, row // turns
    return pl.select(
        arrival_ns=session * 2_000_000_000 // sessions + turn,
        parents=pl.when(turn > 0).then(row - 1),
        think_ns=pl.lit(think_ms * 1_000_000),
        input_tokens=first_tokens + turn * (added_tokens + output_tokens),
        output_tokens=pl.lit(output_tokens),
    )


def bursts():
    arrival_ns = np.repeat(np.arange(20) * 500_000_000, 10)
    return pl.DataFrame({"arrival_ns": arrival_ns}).with_columns(input_tokens=100_000, output_tokens=50)


# Each is the trace, the witness's options and the replay's.
SHAPES = {
    **{f"{rate}k": (chunks_per_second(rate * 1000), {}, []) for rate in (60, 80, 90, 100, 120)},
    "late-ending": (chunks_per_second(80_000), {"end_ms": 5}, []),
    "short-5000/s": (poisson(5000, 10, 50, 4), {"ttft_ms": 10, "itl_ms": 2}, []),
    "streams-10000": (poisson(1000, 20, 100, 50), {"itl_ms": 200}, []),
    "bursts-100k-tokens": (bursts(), {}, []),
    "chains": (chains(300, 20, 200, 50, 50), {}, []),
    "sessions-160k": (chains(50, 40, 4000, 3900, 100), {"itl_ms": 1.5, "ttft_ms": 20}, []),
    "sessions-160k-tls": (chains(50, 40, 4000, 3900, 100), {"itl_ms": 1.5, "ttft_ms": 20, "pem": True}, []),
    "tls-30k": (chunks_per_second(30_000), {"pem": True}, []),
    "tls-60k": (chunks_per_second(60_000), {"pem": True}, []),
    **{
        api: (chunks_per_second(80_000), {}, ["--api", api])
        for api in ("completions", "responses", "messages", "generate")
    },
    "2-workers": (chunks_per_second(60_000), {}, ["--workers", 2]),
    "idle": (poisson(0.2, 10, 50, 2), {}, []),
    "past-the-limit": (poisson(15_000, 2, 50, 4), {"ttft_ms": 10, "itl_ms": 2}, []),
}


def measure(name, folder):
    trace, server_options, options = SHAPES[name]
    trace.write_parquet(folder / "trace.parquet")
    if server_options.get("pem"):
        server_options, options = server_options | {"pem": certificate(folder)}, [*options, "--ca-file", "ca.pem"]
    with witness(folder, **server_options) as server:
        command = [*TRACEKIT, "replay", "trace.parquet", "--url", server.url, "-o", "run", "--json", *options]
        usage = run_measured(command, limit_s=120, cwd=folder)
    verdict = json.loads(usage.stdout)["verdict"]["client"]
    return {"shape": name, **errors(folder / "run", server.truth()), "peak_mb": round(usage.peak_mb), "client": verdict}


if __name__ == "__main__":
    results = []
    for shape in sys.argv[1:] or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            results.append(measure(shape, Path(scratch)))
    show(results)
