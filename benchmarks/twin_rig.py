"""Fits a twin to a real engine once, and checks it on loads and set-ups that the fit never saw.

    python -m benchmarks.twin_rig vllm|sglang FOLDER [--only CASE...]

It takes about twelve minutes. Real runs that FOLDER already has are kept, so a second call only fits and scores again.
"""

import argparse
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import NamedTuple

import tracekit
from testbed.engines import engine

KV_TOKENS = 65_536
VLLM_BLOCK_TOKENS = 64
TRACES = {
    "chat": {"workload": "chat", "rate": 4, "input_tokens": "1500+-700", "output_tokens": "100+-40", "seed": 1},
    "rag": {"workload": "rag", "rate": 2.5, "seed": 2},
}
SLOS = ["ttft_p90<1s", "tpot_p90<60ms"]


class Case(NamedTuple):
    trace: str = "chat"
    scale: float = 1
    kv_tokens: int = KV_TOKENS
    replicas: int = 1
    router: str = "session"


CASES = {
    "runs": Case(),  # the calibration
    "chat": Case(),
    "rag": Case("rag"),
    "twice": Case(scale=2),
    "round-robin": Case(scale=2, replicas=2, router="round-robin"),
    "prefix": Case(scale=2, replicas=2, router="prefix"),
    "sweep": Case(),
    "quarter-kv": Case(scale=0.75, kv_tokens=KV_TOKENS // 4),
}


def flags(name, kv_tokens):
    if name == "vllm":
        return "--num-gpu-blocks-override", kv_tokens // VLLM_BLOCK_TOKENS, "--max-model-len", kv_tokens // 2
    return "--max-total-tokens", kv_tokens


def measure(name, wanted):
    """Make the real runs that are missing. Engines of one KV size are started once."""
    missing = {label: case for label, case in CASES.items() if label in ("runs", *wanted) and not Path(label).exists()}
    for kv_tokens in dict.fromkeys(case.kv_tokens for case in missing.values()):
        with ExitStack() as stack:
            urls = []
            for label, case in missing.items():
                if case.kv_tokens == kv_tokens:
                    while len(urls) < case.replicas:
                        urls.append(stack.enter_context(engine(name, *flags(name, kv_tokens))))
                    run(label, case, urls[: case.replicas])


def run(label, case, urls):
    trace = f"{case.trace}.parquet"
    if label == "runs":
        tracekit.fit(url=urls[0], force=True)
    elif label == "sweep":
        print(tracekit.sweep(trace, url=urls, twin="twin.json", output=label, slo=SLOS), flush=True)
    else:
        tracekit.replay(trace, url=urls, output=label, warmup=2, scale=case.scale, router=case.router)


def score(label, case):
    real = tracekit.report(label).figures
    twin = tracekit.replay(
        f"{case.trace}.parquet",
        twin="twin.json",
        output=f"twin-{label}",
        force=True,
        scale=case.scale,
        cache_tokens=case.kv_tokens,
        replicas=case.replicas,
        router=case.router,
    ).figures
    cells = []
    for latency in ("ttft", "tpot", "e2e"):
        truth, value = (figures[f"{latency}_ms"]["p50"] for figures in (real, twin))
        low, high = twin["prediction"]["ranges"][f"{latency}_p50"]
        cells.append(f"{latency} {truth:7.1f} ms {value / truth - 1:+6.1%}{' ' if low <= truth <= high else '!'}")
    hits = f"hits {real['cache_hit_ratio']:5.1%} {100 * (twin['cache_hit_ratio'] - real['cache_hit_ratio']):+.1f}"
    print(f"{label:12}", *cells, hits, real["verdict"]["load"], *twin["prediction"]["reasons"], sep="  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", choices=list(CASES), default=list(CASES))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with chdir(arguments.folder):
        for trace, options in TRACES.items():
            if not Path(f"{trace}.parquet").exists():
                tracekit.record(f"{trace}.parquet", duration="45s", **options)
        measure(arguments.engine, arguments.only)
        print(tracekit.fit(*Path("runs").glob("*-calibration"), force=True))
        print("Each real p50, and the twin's error. A ! is a truth outside the 90% range.")
        for label, case in CASES.items():
            if Path(label, "run.json").exists():
                score(label, case)


if __name__ == "__main__":
    main()
