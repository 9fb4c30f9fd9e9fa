"""How soon a replay of a long trace sends its first request, and in how much memory.

python benchmarks/start.py [MOONCAKE.jsonl]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
from rig import TRACEKIT, run_measured, show, witness

ROWS = 10_000_000
ROW = pl.int_range(ROWS)
TURN = ROW // 1000 % 4  # a thousand sessions of four turns at a time
PLAIN = {"arrival_ns": ROW * 500_000, "input_tokens": 100 + ROW % 50, "output_tokens": 4}
CHAINED = {"input_tokens": 100 + 50 * TURN, "parents": pl.when(TURN > 0).then(pl.concat_list(ROW - 1000))}
NAMED = {"session": pl.format("session-{}", ROW - 1000 * TURN), "think_ns": 400_000_000}


def measure(name, folder, *options):
    with witness(folder, ttft_ms=10, itl_ms=2) as server:
        usage = run_measured([*TRACEKIT, "replay", "trace.parquet", "--url", server.url, *options], cwd=folder)
    (run,) = folder.glob("runs/*")
    first = pl.read_parquet(run / "requests").sort("sent_ns").row(0, named=True)
    arrived_ns = server.truth().filter(seq=int(first["response_id"][2:]))["arrival_ns"].item()
    subprocess.run(["rm", "-r", run], check=True)
    seconds = (arrived_ns - usage.started_unix_ns) / 1e9
    return {"trace": name, "options": " ".join(options), "first_request_s": seconds, "peak_mb": round(usage.peak_mb)}


if __name__ == "__main__":
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for source in sys.argv[1:]:
            subprocess.run([*TRACEKIT, "import", source, "-o", folder / "trace.parquet"], check=True)
            results.append(measure("Mooncake", folder, "--duration", "20s"))
            results.append(measure("Mooncake", folder, "--speed", "100x"))
        for name, columns in (("10M rows", PLAIN), ("10M rows in sessions", PLAIN | CHAINED | NAMED)):
            pl.select(**columns).write_parquet(folder / "trace.parquet")
            results += [measure(name, folder, "--duration", duration) for duration in ("10s", "60s")]
    show(results)
    began = time.perf_counter()
    for _ in range(10):
        subprocess.run([*TRACEKIT, "--help"], stdout=subprocess.DEVNULL, check=True)
    print(f"tracekit --help: {(time.perf_counter() - began) / 10:.2f} s")
