"""Times generating, transforming and inspecting a trace, each in a process of its own.

python benchmarks/workloads.py [REQUESTS]
"""

import os
import subprocess
import sys
import tempfile
import time


def measure(folder: str, command: str) -> None:
    started = time.perf_counter()
    arguments = [sys.executable, "-m", "tracekit", *command.split()]
    process = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tracekit {command} failed")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"{wall:7.1f} {cpu:6.1f} {megabytes:6.0f}  {command}", flush=True)


def main() -> None:
    rate = (int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000) / 10_000
    print(f"{rate * 10_000:,.0f} requests\n wall s  CPU s     MB  command")
    with tempfile.TemporaryDirectory() as folder:
        for command in (
            f"record --workload chat --rate {rate} --duration 10000s -o chat.parquet",
            f"record --workload agent --rate {rate} --duration 10000s -o agent.parquet",
            "transform chat.parquet --from 1000s --lead-in 500s -o window.parquet",
            "transform chat.parquet --sample 50% -o half.parquet",
            "transform half.parquet --scale 2x -o scaled.parquet",
            "transform half.parquet half.parquet -o merged.parquet",
            "transform agent.parquet --max-context 16000 --max-gap 20ms -o capped.parquet",
            "inspect chat.parquet --html chat.html",
            "inspect agent.parquet",
        ):
            measure(folder, command)


if __name__ == "__main__":
    main()
