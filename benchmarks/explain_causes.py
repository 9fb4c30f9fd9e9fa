"""Plants causes of slowness on the rig's vLLM and SGLang, and scores what `explain` names first, and its steps.

    python -m benchmarks.explain_causes FOLDER [--rounds tuning a b] [--runs N]

Runs that FOLDER already has are only scored again. A round starts four engines, and a run takes about 10 s.
`explain` was tuned on the round `tuning` alone.
"""

import argparse
import zlib
from pathlib import Path

import polars as pl

import tracekit
from testbed.plants import RIGHT_CAUSES, ROOMY_PLANTS, TIGHT_PLANTS, Setup, plant, started, step_scores

ROUNDS = {
    "tuning": {"card": "l40s", "step_tokens": 2048, "kv_tokens": 12_288, "batch_limit": 10},
    "a": {"card": "a10", "step_tokens": 1024, "kv_tokens": 8448, "batch_limit": 12},
    "b": {"card": "l40s", "step_tokens": 4096, "kv_tokens": 16_384, "batch_limit": 14},
}


def planted_runs(folder, round_name, runs, port):
    """Yields the engine, the plant and the run's folder."""
    for engine in ("vllm", "sglang"):
        for tight, plants in ((False, ROOMY_PLANTS), (True, TIGHT_PLANTS)):
            wanted = {folder / f"{round_name}-{engine}-{name}-{n}": name for n in range(runs) for name in plants}
            if missing := [run for run in wanted if not run.with_suffix(".csv").exists()]:
                with started(Setup(engine, tight=tight, **ROUNDS[round_name]), folder / "steps.log", port) as rig:
                    for run in missing:
                        plant(rig, wanted[run], zlib.crc32(run.name.encode()), run)
            yield from ((engine, name, run) for run, name in wanted.items())


def score(engine, name, run):
    figures = tracekit.explain(run).figures
    first = figures["causes"][0]["cause"] if figures["causes"] else None
    is_right = first in RIGHT_CAUSES[name] and figures["finding"] != "cannot_see_steps"
    if not is_right:
        print(f"{run.name}: {figures['finding']}, {first}")
    has_one_engine = name != "slow_replica" and figures["finding"] != "cannot_see_steps"
    steps = step_scores(run, run.with_suffix(".csv")) if has_one_engine else {}
    return {"engine": engine, "plant": name, "right": is_right, "first": first or "none"} | steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", nargs="+", choices=ROUNDS, default=["a", "b"])
    parser.add_argument("--runs", type=int, default=8, help="of each plant, on each engine of a round")
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    runs = [run for name in options.rounds for run in planted_runs(options.folder, name, options.runs, options.port)]
    scores = pl.DataFrame([score(*run) for run in runs])
    named = (
        pl.col("first")
        .value_counts(sort=True)
        .struct.json_encode()
        .str.join(" ")
        .str.replace_all('[{}"]|first|count|[:,]', " ")
    )
    with pl.Config(tbl_rows=-1, fmt_str_lengths=100, tbl_width_chars=150):
        print(scores.group_by("plant", maintain_order=True).agg(pl.len(), pl.sum("right"), named))
        print(
            scores.group_by("engine", maintain_order=True).agg(
                pl.sum("steps"),
                right_batch=pl.sum("right_steps") / pl.sum("steps"),
                prefill_found=pl.sum("found_prefill") / pl.sum("true_prefill"),
            )
        )


if __name__ == "__main__":
    main()
