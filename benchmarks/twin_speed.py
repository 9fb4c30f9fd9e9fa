"""Times whole commands on Mooncake's conversation trace: a prediction for eight replicas, and a sweep by replicas.

    python benchmarks/twin_speed.py conversation_trace.jsonl [--aisimulate PROGRAM]

AISimulate gets the same trace and replicas, in a network namespace with no route out. The twin is written by hand,
with about the speed of AISimulate's model and GPU, so that both simulate a like number of steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

REPLICAS = 8
ENGINE = {
    "step_ms": {
        "by_tokens": {1: 7.0, 256: 9.5, 8192: 190.0},
        "per_1k_context": 0.05,
        "per_1k_context_short_prefill": 0.05,
        "per_1k_context_long_prefill": 0.05,
        "per_1m_attention": 0.9,
    },
    "step_tokens": 8192,
    "batch_size": 256,
    "cache_tokens": 400_000,
}


def timed(label, *command, **options):
    began, before = time.perf_counter(), os.times()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    seconds, after = time.perf_counter() - began, os.times()
    if done.returncode:
        sys.exit(f"{label} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{label:42} {seconds:6.1f} s, {cpu_s:6.1f} s of CPU")
    return seconds


def tracekit(label, *arguments):
    return timed(label, sys.executable, "-m", "tracekit", *arguments)


def aisimulate(program, trace):
    config = {
        "traffic": {
            "source": {"type": "trace", "paths": [str(trace)], "format": "mooncake", "block_size": 512},
            "load": {"type": "trace_timestamps"},
        },
        "engine": {
            "mode": "aggregated",
            "model": "meta-llama/Meta-Llama-3.1-8B",
            "hardware": "h100_sxm",
            "backend": "vllm",
            "workers": {"aggregated": {"parallelism": {"replicas": REPLICAS}}},
        },
    }
    Path("prediction.yaml").write_text(json.dumps(config))
    command = ("unshare", "-rn", program, "predict", "--config", "prediction.yaml", "--output-dir", "prediction")
    return timed("AISimulate", *command, env={"HOME": str(Path.cwd()), "PATH": os.defpath})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=lambda path: Path(path).resolve())
    parser.add_argument("--aisimulate", type=lambda path: Path(path).absolute(), metavar="PROGRAM")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("twin.json").write_text(json.dumps({"engine": ENGINE}))
        tracekit("import", "import", arguments.trace, "-o", "trace.parquet")
        twin = ("trace.parquet", "--twin", "twin.json")
        seconds = {
            router: tracekit(f"replay, {router} router", "replay", *twin, "--replicas", REPLICAS, "--router", router)
            for router in ("round-robin", "prefix")
        }
        if arguments.aisimulate:
            ratio = aisimulate(arguments.aisimulate, arguments.trace) / seconds["round-robin"]
            print(f"AISimulate took {ratio:.1f} times as long as the round-robin replay.")
        tracekit("sweep by replicas", "sweep", *twin, "--by", "replicas", "--router", "prefix", "--slo", "ttft_p90<3s")


if __name__ == "__main__":
    main()
