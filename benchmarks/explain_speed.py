"""The time and memory that `tracekit explain` takes on 10 million chunks, and what its line adds to `report`.

python -m benchmarks.explain_speed [--chunks N] [--keep FOLDER]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import tracekit
from testbed import queues
from testbed.plants import traffic
from testbed.ticking import serve
from tracekit.analysis.explain.causes import why_slow
from tracekit.common.units import SECOND

# Replicas, requests a second, and tokens in a reply.
SHAPES = {"one replica": (1, 12, 200), "eight replicas": (8, 40, 200), "eight, short replies": (8, 100, 30)}


def write(folder, replicas, rate, reply, chunks):
    """A simulated stretch, laid end to end as often as it takes."""
    rng = np.random.default_rng(0)
    rows = traffic(rng, rate, 600, reply, seconds=200_000 // (rate * reply))
    served = serve(rows, replica=rng.integers(0, replicas, rows.height), pauses=[(10, 2)])
    lap_ns = served.chunks["at_ns"].max() + SECOND

    def laps(table):
        moments = pl.col("^.*_ns$").exclude("gap_ns", "longest_stall_ns")
        count = -(-chunks // served.chunks.height)
        return pl.concat(table.with_columns(moments + n * lap_ns, pl.col("id") + n * rows.height) for n in range(count))

    queues.write_run(folder, laps(served.requests), laps(served.chunks))


def measure(*words):
    """Seconds, CPU seconds and peak GB of a command."""
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "tracekit", *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=10_000_000)
    parser.add_argument("--keep", type=Path, help="Keep the runs in this folder, and use those that it has.")
    parser.add_argument("--write", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write(options.keep / options.write, *SHAPES[options.write], options.chunks)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        for name in SHAPES:
            if not (folder / name).exists():
                # In a child, since a process's peak memory is inherited by those that it starts.
                words = ["--chunks", str(options.chunks), "--keep", folder, "--write", name]
                subprocess.run([sys.executable, "-m", __spec__.name, *words], check=True)
            seconds, cpu, gb = measure("explain", folder / name, "--json")
            print(f"{name:22} explain {seconds:.1f} s, {cpu:.1f} s of CPU, {gb:.2f} GB")
        for name in SHAPES:
            run = tracekit.load_run(folder / name)
            requests, began = run.requests.collect(), time.perf_counter()
            why_slow(run, requests)
            print(f"{name:22} the report's line {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
