"""Plants a known cause of slowness in a short run on one of the rig's real engines."""

import json
import os
import shutil
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

import tracekit
from testbed.engines import engine_process
from tracekit.jobs.serve import simulated_server

# What `explain` may name first. A small KV cache both makes requests wait and takes running ones out of the batch.
RIGHT_CAUSES = {
    "calm": [None],
    "long_prompt": ["other_prefill", "own_prefill"],
    "stopped_process": ["pause"],
    "slow_replica": ["slow_replica"],
    "small_kv_cache": ["queue", "preempted"],
    "low_batch_limit": ["queue"],
    "cold_cache": ["cache_miss"],
}
ROOMY_PLANTS = ("calm", "long_prompt", "stopped_process", "slow_replica")
TIGHT_PLANTS = ("small_kv_cache", "low_batch_limit", "cold_cache")
_CARDS = {"l40s": (0.024, 75e-6), "a10": (0.034, 215e-6)}  # about how many seconds a step and a prompt token take
_SECONDS = 5  # of arrivals


@dataclass(frozen=True)
class Setup:
    """A tight engine has a small KV cache, a low batch limit and no prefix cache. The traffic decides which hurts."""

    engine: str
    card: str = "l40s"
    tight: bool = False
    step_tokens: int = 2048
    kv_tokens: int = 12_288
    batch_limit: int = 10

    def flags(self):
        if self.engine == "vllm":
            tight = ["--num-gpu-blocks-override", self.kv_tokens // 64, "--max-model-len", 8192]
            tight += ["--max-num-seqs", self.batch_limit, "--no-enable-prefix-caching"]
            budget = "--max-num-batched-tokens"
        else:
            tight = ["--max-total-tokens", self.kv_tokens, "--max-running-requests", self.batch_limit]
            tight += ["--disable-radix-cache"]
            budget = "--chunked-prefill-size"
        return ["--card", self.card, budget, self.step_tokens, *(tight if self.tight else [])]


@dataclass(frozen=True)
class Rig:
    setup: Setup
    url: str
    process_group: int
    step_log: Path


@contextmanager
def started(setup, step_log, port=None):
    with engine_process(setup.engine, "--step-log", step_log, *setup.flags(), port=port) as (url, group):
        yield Rig(setup, url, group, Path(step_log))


def plant(rig, name, seed, folder):
    """Replay into `folder`. The engine's true steps go beside it, with the ending .csv."""
    rng = np.random.default_rng([seed, *name.encode()])
    step_s, _ = _CARDS[rig.setup.card]
    urls = [rig.url]
    with ExitStack() as stack:
        if name == "slow_replica":
            speed = rng.uniform(1.8, 4) / step_s
            urls += [stack.enter_context(simulated_server(decode_speed=speed)) for _ in range(rng.integers(1, 3))]
        if name == "stopped_process":
            stopper = threading.Thread(target=_stop, args=(rig, folder, rng.uniform(2, 4), rng.uniform(1, 3)))
            stopper.start()
            stack.callback(stopper.join)
        trace = _trace(name, rig.setup, rng, folder.with_suffix(".parquet"))
        tracekit.replay(trace, url=urls, model="smollm", check=False, output=folder)
    shutil.copy(rig.step_log, folder.with_suffix(".csv"))
    return folder


def traffic(rng, rate, prompt, reply, seconds=_SECONDS):
    """Separate requests at random times. Lengths are even within half of `prompt` and `reply` either way."""
    count = max(round(rate * seconds), 6)
    return pl.DataFrame(
        {
            "arrival_ns": np.sort(rng.integers(0, seconds * 10**9, count)),
            "input_tokens": (prompt * rng.uniform(0.5, 1.5, count)).astype(int),
            "output_tokens": (reply * rng.uniform(0.5, 1.5, count)).astype(int),
        }
    )


def _trace(name, setup, rng, path):
    step_s, token_s = _CARDS[setup.card]
    rate = rng.uniform(2, 4)
    if name == "calm" and setup.tight:
        rate /= 2  # or it would reach the batch limit
    # Prefills take 4 to 10% of the engine's time.
    light = traffic(rng, rate, max(rng.uniform(0.04, 0.1) / rate / token_s, 100), rng.uniform(1, 2) / step_s)
    if name == "long_prompt":
        long = {"arrival_ns": int(rng.uniform(1.5, 3.5) * 1e9), "input_tokens": int(rng.uniform(1, 2.2) / token_s)}
        return pl.concat([light, pl.DataFrame(long | {"output_tokens": 30})]).sort("arrival_ns")
    if name == "slow_replica":
        return traffic(rng, 2 * rate, 200, rng.uniform(1, 2) / step_s)
    if name == "low_batch_limit":
        reply_s = rng.uniform(0.8, 1.4)
        return traffic(rng, rng.uniform(1.3, 1.9) * setup.batch_limit / reply_s, 100, reply_s / step_s, seconds=3)
    if name == "small_kv_cache":
        fit, reply_s = rng.uniform(0.45, 0.7) * setup.batch_limit, rng.uniform(2.5, 3.5)
        prompt = setup.kv_tokens / fit - reply_s / step_s / 2
        return traffic(rng, rng.uniform(1.5, 2) * fit / reply_s, prompt, reply_s / step_s, seconds=3)
    if name == "cold_cache":
        return _questions_on_one_document(rng, setup, path)
    return light


def _questions_on_one_document(rng, setup, path):
    step_s, token_s = _CARDS[setup.card]
    document = int(min(rng.uniform(0.2, 0.4) / token_s, setup.kv_tokens / 8))  # or the KV cache would be planted too
    workload = path.with_suffix(".toml")
    workload.write_text(
        f"rate = 1\n[[groups]]\nname = 'questions'\nturns = 1\nmessage_tokens = '30..120'\n"
        f"output_tokens = {int(rng.uniform(0.4, 0.8) / step_s)}\n"
        f"prefixes = [{{ tokens = {document} }}]\n"
    )
    rate, seed = rng.uniform(0.3, 0.5) / (document * token_s), int(rng.integers(1 << 30))
    return tracekit.record(path, workload=workload, rate=rate, sessions=int(rng.integers(8, 12)), seed=seed, force=True)


def _stop(rig, folder, after_s, for_s):
    """Stop the engine's processes so long after the run began."""
    start_ns, deadline = 0, time.monotonic() + 60
    while not start_ns and time.monotonic() < deadline:
        time.sleep(0.1)
        with suppress(OSError):
            start_ns = json.loads((folder / "run.json").read_text())["start_unix_ns"]
    time.sleep(max(start_ns / 1e9 + after_s - time.time(), 0))
    os.killpg(rig.process_group, signal.SIGSTOP)
    try:
        time.sleep(for_s)
    finally:
        os.killpg(rig.process_group, signal.SIGCONT)


def step_scores(run, step_log):
    """Counts that hold a run's steps against the engine's own log: those that decode, and prefill tokens."""
    loaded = tracekit.load_run(run)
    found = loaded.steps.collect()
    end_ns = pl.col("start_ns") - loaded.info.start_unix_ns + (pl.col("duration_ms") * 1e6).cast(pl.Int64)
    true = (
        pl.read_csv(step_log).with_columns(end_ns=end_ns).filter(pl.col("end_ns").is_between(0, found["end_ns"].max()))
    )
    decoding, seen = (steps.filter(pl.col("decodes") > 0).sort("end_ns") for steps in (true, found))
    next_seen = decoding.join_asof(seen, on="end_ns", strategy="forward", coalesce=False)
    delay_ns = int((next_seen["end_ns_right"] - next_seen["end_ns"]).median())
    pairs = decoding.with_columns(pl.col("end_ns") + delay_ns).join_asof(seen, on="end_ns", strategy="nearest")
    return {
        "steps": decoding.height,
        "right_steps": pairs.filter(pl.col("decodes") == pl.col("decodes_right"))["step"].n_unique(),
        "true_prefill": true["prefill_tokens"].sum(),
        "found_prefill": found["prefill_tokens"].sum(),
    }
