"""Times `import` and `export` on files that it makes itself.

python benchmarks/import_export.py [--rows 20000000]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_STEP = 500_000


def write_azure(path: Path, rows: int) -> None:
    import numpy as np
    import polars as pl

    rng, start_us = np.random.default_rng(0), 1_715_299_200 * 10**6
    with path.open("wb") as file:
        for done in range(0, rows, _STEP):
            size = min(_STEP, rows - done)
            times = start_us + np.cumsum(rng.integers(1, 60_000, size))
            start_us = times[-1]
            pl.DataFrame(
                {
                    "TIMESTAMP": pl.Series(times).cast(pl.Datetime("us")).dt.strftime("%F %T%.6f+00:00"),
                    "ContextTokens": rng.integers(1, 8000, size),
                    "GeneratedTokens": rng.integers(1, 500, size),
                }
            ).write_csv(file, include_header=not done)


def write_mooncake(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for row in range(rows):
            ids = [0, *range(row // 4 * 40 + 1, row // 4 * 40 + 10 + row % 4 * 8)]
            line = {"timestamp": row * 50, "input_length": 512 * len(ids), "output_length": 200, "hash_ids": ids}
            file.write(json.dumps(line) + "\n")


def write_sharegpt(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for session in range(rows // 5):
            turns = [
                {"from": ("human", "gpt")[at % 2], "value": f"turn {at} of chat {session} goes on " * (5, 30)[at % 2]}
                for at in range(10)
            ]
            file.write(json.dumps({"conversations": turns}) + "\n")


def measure(label: str, folder: str, *args: str) -> None:
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "tracekit", *args], cwd=folder, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"tracekit {' '.join(args)} failed")
    peak_mb = usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    cpu_s = usage.ru_utime + usage.ru_stime
    print(f"{label:<48}{time.perf_counter() - began:7.1f} s {cpu_s:7.1f} s of CPU {peak_mb:6} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000, help="of the CSV; the other files are in proportion")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        for name, write, size in (
            ("azure.csv", write_azure, rows),
            ("mooncake.jsonl", write_mooncake, rows // 100),
            ("sharegpt.jsonl", write_sharegpt, rows // 400),
        ):
            write(Path(folder, name), size)
            measure(f"import {name}, {size:,} requests", folder, "import", name, "-o", f"{name}.parquet")
        measure(
            "export those of mooncake.jsonl as mooncake",
            folder,
            "export",
            "mooncake.jsonl.parquet",
            "--format=mooncake",
        )
        measure(
            "export those of sharegpt.jsonl as jsonl",
            folder,
            "export",
            "sharegpt.jsonl.parquet",
            "--format=jsonl",
            "-o",
            "out",
        )
        measure("import that again", folder, "import", "out")


if __name__ == "__main__":
    main()
