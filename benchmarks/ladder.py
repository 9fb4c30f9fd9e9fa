"""tracekit and its peers on one ladder of loads, against the witness server, in one run.

python benchmarks/ladder.py [--aiperf PATH] [--inference-perf PATH] [--plot FILE.png] [CHUNKS_PER_S...]

Give each peer an environment of its own. The load is 10 s of Poisson arrivals, 500 tokens in and 200 one-token chunks
out, with a TTFT of 50 ms and 10 ms between chunks. Lateness is the server's arrival time less the schedule, with the
median forgiven. TTFT error is the tool's reported p99 less the true p99. Each peer runs with each of its settings
below, and the setting with the least error stands for it.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from rig import TRACEKIT, p99_ms, poisson, run_measured, show, witness

TOKENIZER = "openai-community/gpt2"
OUTPUT_TOKENS = 200
HOPELESS_MS = 1000  # a tool that is this late is not given the next rung


def tracekit(_program, _setting, trace, url, folder):
    trace.write_parquet(folder / "trace.parquet")
    usage = run_measured([*TRACEKIT, "replay", "trace.parquet", "--url", url, "--json"], cwd=folder)
    return usage, json.loads(usage.stdout)["ttft_ms"]["p99"]


def aiperf(program, setting, trace, url, folder):
    lines = trace.select(
        timestamp=pl.col("arrival_ns") // 10**6, input_length="input_tokens", output_length="output_tokens"
    )
    lines.write_ndjson(folder / "trace.jsonl")
    words = f"""profile -m witness --url {url} --endpoint-type chat --streaming --tokenizer {TOKENIZER}
        --input-file trace.jsonl --custom-dataset-type mooncake_trace --fixed-schedule --use-server-token-count
        --ui none --no-gpu-telemetry --no-server-metrics --artifact-dir out {setting}"""
    usage = run_measured([program, *words.split()], cwd=folder, limit_s=300)
    return usage, json.loads((folder / "out/profile_export_aiperf.json").read_text())["time_to_first_token"]["p99"]


def inference_perf(program, setting, trace, url, folder):
    stamp = (pl.datetime(2024, 1, 1) + pl.duration(nanoseconds="arrival_ns")).dt.strftime("%Y-%m-%d %H:%M:%S%.6f")
    trace.select(TIMESTAMP=stamp, ContextTokens="input_tokens", GeneratedTokens="output_tokens").write_csv(
        folder / "trace.csv"
    )
    words = f"""--server.type vllm --server.base_url {url} --server.model_name witness --api.type completion
        --api.streaming true --tokenizer.pretrained_model_name_or_path {TOKENIZER} --data.type random
        --load.worker_max_concurrency 4000 --load.type trace_replay --load.stages [{{"rate":1,"duration":10}}]
        --load.trace.file trace.csv --load.trace.format AzurePublicDataset
        --data.trace.file trace.csv --data.trace.format AzurePublicDataset {setting}"""
    usage = run_measured([program, *words.split()], cwd=folder, limit_s=300)
    summary = json.loads(next(folder.rglob("summary_lifecycle_metrics.json")).read_text())
    return usage, summary["successes"]["latency"]["time_to_first_token"]["p99"] * 1000


SETTINGS = {
    tracekit: [""],
    aiperf: ["--workers-max 1 --record-processors 1", "--workers-max 2 --record-processors 1"],
    inference_perf: ["--load.num_workers 1", "--load.num_workers 2"],
}


def measure(tool, program, setting, rate):
    # Whole milliseconds, since that is all that aiperf's format can say.
    trace = poisson(rate / OUTPUT_TOKENS, 10).with_columns(pl.col("arrival_ns") // 10**6 * 10**6)
    with tempfile.TemporaryDirectory() as scratch:
        with witness(Path(scratch)) as server:
            usage, reported_ms = tool(program, setting, trace, server.url, Path(scratch))
        truth = server.truth().filter(tokens=OUTPUT_TOKENS).sort("arrival_ns")
    if truth.height != trace.height:
        raise RuntimeError(f"{truth.height} of {trace.height} requests arrived")
    late_ns = truth["arrival_ns"].to_numpy() - truth["arrival_ns"][0] - trace["arrival_ns"].to_numpy()
    return {
        "chunks/s": rate,
        "tool": tool.__name__.replace("_", "-"),
        "lateness_ms": p99_ms(late_ns - np.median(late_ns)),
        "ttft_error_ms": abs(reported_ms - p99_ms(truth["first_token_ns"] - truth["arrival_ns"])),
        "first_request_s": (truth["arrival_ns"][0] - usage.started_unix_ns) / 1e9,
        "peak_mb": round(usage.peak_mb),
        "setting": setting,
    }


def climb(programs, rates):
    for rate in rates:
        for tool, program in list(programs.items()):
            tries = []
            for setting in SETTINGS[tool]:
                try:
                    tries.append(measure(tool, program, setting, rate))
                    print(tries[-1], file=sys.stderr)
                except RuntimeError as error:
                    print(f"{tool.__name__} {setting} failed at {rate}: {error}", file=sys.stderr)
            best = min(tries, key=lambda row: row["lateness_ms"] + row["ttft_error_ms"], default=None)
            if best:
                yield best
            if not best or best["lateness_ms"] > HOPELESS_MS:
                del programs[tool]


def plot(rows, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for axis, (column, title) in zip(
        axes, {"lateness_ms": "p99 lateness", "ttft_error_ms": "Error in p99 TTFT"}.items(), strict=True
    ):
        for (tool,), own in pl.DataFrame(rows).group_by("tool", maintain_order=True):
            axis.loglog(own["chunks/s"], own[column], marker="o", label=tool)
        axis.set(title=title, xlabel="chunks/s", ylabel="ms")
        axis.grid(alpha=0.3)
    axes[0].legend()
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rates", nargs="*", type=int, default=[2000, 10_000, 20_000, 30_000, 60_000, 80_000, 100_000])
    parser.add_argument("--aiperf")
    parser.add_argument("--inference-perf")
    parser.add_argument("--plot", help="needs matplotlib")
    given = parser.parse_args()
    programs = {tracekit: sys.executable, aiperf: given.aiperf, inference_perf: given.inference_perf}
    results = list(climb({tool: program for tool, program in programs.items() if program}, given.rates))
    show(results)
    if given.plot:
        plot(results, given.plot)
