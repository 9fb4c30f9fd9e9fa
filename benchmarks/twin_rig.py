"""Fits a twin to a real engine once, and checks it on loads and set-ups that the fit never saw.

    python -m benchmarks.twin_rig vllm|sglang FOLDER [--only CASE...]

It takes about ten minutes. Real runs that FOLDER already has are kept, so a second call only fits and scores again.
"""

import argparse
from contextlib import ExitStack, chdir
from pathlib import Path

import tracekit
from testbed.engines import engine

KV_TOKENS = 65_536
VLLM_BLOCK_TOKENS = 64
TRACES = {
    "chat": {"workload": "chat", "rate": 4, "input_tokens": "1500+-700", "output_tokens": "100+-40", "seed": 1},
    "rag": {"workload": "rag", "rate": 2.5, "seed": 2},
}
# By the KV size and the number of engines: each case's trace and options.
SETUPS = {
    (KV_TOKENS, 1): {"chat": ("chat", {}), "rag": ("rag", {}), "twice": ("chat", {"scale": 2})},
    (KV_TOKENS // 4, 1): {"quarter-kv": ("chat", {"scale": 0.75})},
    (KV_TOKENS, 2): {router: ("chat", {"scale": 2, "router": router}) for router in ("round-robin", "prefix")},
}
SWEEP = {"slo": ["ttft_p90<1s", "tpot_p90<60ms"]}


def start(stack, name, kv_tokens, count):
    size = ["--num-gpu-blocks-override", kv_tokens // VLLM_BLOCK_TOKENS, "--max-model-len", kv_tokens // 2]
    flags = size if name == "vllm" else ["--max-total-tokens", kv_tokens]
    return [stack.enter_context(engine(name, *flags)) for _ in range(count)]


def measure(name, wanted):
    """Make the real runs that are missing, with each set-up started once."""
    for (kv_tokens, count), cases in SETUPS.items():
        is_fitted_setup = (kv_tokens, count) == (KV_TOKENS, 1)
        own = [*cases, *(["runs", "sweep"] if is_fitted_setup else [])]
        missing = [case for case in own if (case in wanted or case == "runs") and not Path(case).exists()]
        with ExitStack() as stack:
            urls = start(stack, name, kv_tokens, count) if missing else []
            if "runs" in missing:
                tracekit.fit(url=urls[0], force=True)
            for case in set(missing) & set(cases):
                trace, options = cases[case]
                tracekit.replay(f"{trace}.parquet", url=urls, output=case, warmup=2, **options)
            if "sweep" in missing:
                print(tracekit.sweep("chat.parquet", url=urls, twin="twin.json", output="sweep", **SWEEP))


def score(case, trace, options):
    real = tracekit.report(case).figures
    twin = tracekit.replay(f"{trace}.parquet", twin="twin.json", output=f"twin-{case}", force=True, **options).figures
    cells = []
    for latency in ("ttft", "tpot", "e2e"):
        truth, value = (figures[f"{latency}_ms"]["p50"] for figures in (real, twin))
        low, high = twin["prediction"]["ranges"][f"{latency}_p50"]
        cells.append(f"{latency} {truth:7.1f} ms {value / truth - 1:+6.1%}{' ' if low <= truth <= high else '!'}")
    hits = f"hits {real['cache_hit_ratio']:5.1%} {100 * (twin['cache_hit_ratio'] - real['cache_hit_ratio']):+.1f}"
    print(f"{case:12}", *cells, hits, real["verdict"]["load"], *twin["prediction"]["reasons"], sep="  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=[*(case for cases in SETUPS.values() for case in cases), "sweep"])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with chdir(arguments.folder):
        for trace, options in TRACES.items():
            if not Path(f"{trace}.parquet").exists():
                tracekit.record(f"{trace}.parquet", duration="45s", **options)
        measure(arguments.engine, arguments.only)
        print(tracekit.fit(*Path("runs").glob("*-calibration"), force=True))
        print("Each real p50, and the twin's error. A ! is a truth outside the 90% range.")
        for (kv_tokens, count), cases in SETUPS.items():
            for case, (trace, options) in cases.items():
                if Path(case).exists():
                    score(case, trace, options | {"cache_tokens": kv_tokens, "replicas": count})


if __name__ == "__main__":
    main()
