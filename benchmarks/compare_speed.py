"""Time and memory of compare on two large runs.

From the checkout: python -m benchmarks.compare_speed [CHUNKS A SIDE]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from testbed import queues

CHUNKS_A_REQUEST, REQUESTS_A_PART = 200, 5000


def write(folder, requests, seed):
    rng = np.random.default_rng(seed)
    lengths = {"output_tokens": CHUNKS_A_REQUEST, "output_chunks": CHUNKS_A_REQUEST}
    rows = queues.slots(queues.poisson(rng, 50, requests), rng.lognormal(0, 0.5, requests), 80, **lengths)
    queues.write_run(folder, rows, queues.even_chunks(rows.clear()))
    for number, part in enumerate(rows.iter_slices(REQUESTS_A_PART), 100):
        chunks = queues.even_chunks(part)
        gaps = (pl.col("gap_ns") * pl.Series(rng.lognormal(0, 0.3, chunks.height))).cast(pl.Int64)
        chunks.with_columns(gaps).write_parquet(folder / "chunks" / f"part-{number:08}.parquet")
    return folder


def main(chunks):
    with tempfile.TemporaryDirectory() as scratch:
        sides = [write(Path(scratch, str(seed)), chunks // CHUNKS_A_REQUEST, seed) for seed in (1, 2)]
        start = time.monotonic()
        child = subprocess.Popen([sys.executable, "-m", "tracekit", "compare", *sides], stdout=subprocess.DEVNULL)
        _, status, used = os.wait4(child.pid, 0)
        assert status == 0
        print(
            f"compare, {chunks:,} chunks a side: {time.monotonic() - start:.1f} s, "
            f"{used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1024:.0f} MB"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000_000)
