"""Time and peak memory of `tracekit report` on a large run, and the size of its page.

Usage: python -m benchmarks.report [MILLION_CHUNKS [CHUNKS_PER_REQUEST]]
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from testbed import queues

_PAYLOAD = b'{"id":"chatcmpl-1","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":" word"}}]}'


def make_run(folder, chunks, each):
    """Four-turn sessions on a server at 0.7 of its capacity, with every gap and read delay different."""
    rng, count = np.random.default_rng(0), chunks // each
    prompts = rng.integers(100, 4000, count)
    columns = {"session": pl.format("s{}", pl.col("id") // 4), "turn": pl.col("id") % 4 + 1, "longest_stall_ns": 10**7}
    columns |= {"input_tokens": prompts, "cached_tokens": prompts // 2, "output_tokens": each, "output_chunks": each}
    rows = queues.slots(queues.poisson(rng, 70, count), rng.lognormal(0.2, 0.7, count), 156, **columns)
    queues.write_run(folder, rows, {})
    for number, part in enumerate(rows.iter_slices(2_000_000 // each)):
        table = queues.even_chunks(part).sort("at_ns")
        noise = pl.Series(rng.lognormal(0, 0.5, table.height))
        table.with_columns(
            gap_ns=(pl.col("gap_ns") * noise).cast(pl.Int64),
            read_ns=pl.col("at_ns") + (noise * 80_000).cast(pl.Int64),
            data=pl.lit(_PAYLOAD),
        ).write_parquet(folder / "chunks" / f"part-1{number:07}.parquet", row_group_size=128 * 1024)


def measure(*arguments):
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "tracekit", *arguments], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    peak_mb = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    cpu = used.ru_utime + used.ru_stime
    return f"{time.perf_counter() - began:.1f} s, {cpu:.1f} s of CPU, {peak_mb:,.0f} MB, status {status >> 8}"


def main(million_chunks=10, each=200):
    with tempfile.TemporaryDirectory() as scratch:
        run, page = Path(scratch, "run"), Path(scratch, "report.html")
        # In a process of its own, since a child's peak memory starts from its parent's.
        maker = multiprocessing.get_context("spawn").Process(target=make_run, args=(run, million_chunks * 10**6, each))
        maker.start()
        maker.join()
        print(f"{million_chunks} million chunks, {million_chunks * 10**6 // each:,} requests")
        print("report:", measure("report", run, "--json"))
        options = ("--slo", "ttft_p99<60s", "--by", "turn", "--html", page, "--with-text")
        print("with an SLO, groups and a page:", measure("report", run, "--json", *options))
        print(f"page: {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
