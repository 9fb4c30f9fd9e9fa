"""compare and sweep on running servers. Each part takes a few minutes, and wants an idle machine.

python benchmarks/decisions_live.py eviction
python benchmarks/decisions_live.py cache URL_WITH_PROMPT_CACHE URL_WITHOUT
"""

import sys
import tempfile
from pathlib import Path

import polars as pl

import tracekit
from tracekit.jobs.serve import simulated_server


def conversations(sessions, turns, first_tokens, apart_s, think_s):
    session, turn = pl.col("id") // turns, pl.col("id") % turns
    return pl.DataFrame({"id": range(sessions * turns)}).with_columns(
        arrival_ns=((session * apart_s + turn * (think_s + 0.1)) * 1e9).cast(pl.Int64),
        parents=pl.when(turn > 0).then(pl.concat_list(pl.col("id") - 1)),
        think_ns=pl.when(turn > 0).then(round(think_s * 1e9)),
        input_tokens=first_tokens + 25 * turn,
        output_tokens=8,
    )


def eviction(scratch):
    """At scale 1 about 9 sessions are live, and fill under half of the small cache."""
    trace = conversations(24, 6, 4000, 0.5, 0.8)
    for by, cache_tokens in (("scale", 1_000_000), ("scale", 80_000), ("speed", 80_000)):
        with simulated_server(cache_tokens=cache_tokens, prefill_speed=60_000) as url:
            result = tracekit.sweep(trace, slo="ttft_p90<1s", by=by, url=url, output=scratch / f"{by}{cache_tokens}")
        print(f"A cache of {cache_tokens:,} tokens. {result}\n", flush=True)


def cache(scratch, with_cache, without):
    trace = conversations(3, 4, 90, 1, 0)
    for name, url in (("off", without), ("on", with_cache), ("again", with_cache)):
        tracekit.replay(trace, url=url, concurrency=1, repeat=3, output=scratch / name)
    print(tracekit.compare(scratch / "off", scratch / "on"), end="\n\n")
    print(tracekit.compare(scratch / "on", scratch / "again"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"eviction": eviction, "cache": cache}[sys.argv[1]](Path(folder), *sys.argv[2:])
