"""The traces that `fit --url` replays. A short pilot finds the server's rough speed, which sizes the calibration."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis import metrics
from tracekit.common.errors import TracekitError
from tracekit.common.units import SECOND
from tracekit.run.read import Run

PILOT_SECONDS, MOST_PILOT_SECONDS = 5, 30
MOST_SECONDS = 170  # of the pilot and the calibration together; with their probes, three minutes

_PILOT_PROMPTS = (32, 256, 32, 256, 32, 256)
_PILOT_REPLY = 24
_LONGEST_PROMPT = 32_000
_BURST_REQUESTS = 300  # more than the usual batch limit of 256
_BURST_AT_S = 85
_USUAL_CONTEXT = 4096  # where the server does not say


@dataclass(frozen=True)
class Speeds:
    step_s: float
    prompt_token_s: float
    context_tokens: int  # the longest prompt and reply


def pilot_trace() -> pl.DataFrame:
    return pl.DataFrame({"arrival_ns": 0, "input_tokens": _PILOT_PROMPTS, "output_tokens": _PILOT_REPLY})


def speeds_of(pilot: Run) -> Speeds:
    ok = pilot.requests.filter(metrics.is_ok()).with_columns(metrics.ttft_ms(), metrics.tpot_ms()).collect()
    step_ms = ok.select(pl.median("tpot_ms")).item()
    if not step_ms:
        error = pilot.requests.select(pl.col("error").drop_nulls().first()).collect().item()
        raise TracekitError(f"The server streamed no reply to calibrate with{f': {error}' if error else '.'}")
    longest = ok.filter(pl.col("asked_input_tokens") == pl.max("asked_input_tokens"))
    token_ms = longest.select((pl.col("ttft_ms") / pl.col("asked_input_tokens")).min()).item()
    target = pilot.info.target
    context_tokens = min(target.context_tokens or _USUAL_CONTEXT, target.engine.kv_tokens or _LONGEST_PROMPT * 2)
    return Speeds(step_ms / 1e3, token_ms / 1e3, context_tokens)


def calibration_trace(speeds: Speeds) -> pl.DataFrame:
    """Light load, then long contexts, then a heavier load, then a burst. Each shows other terms of a step's time."""
    trace = _Builder(speeds)
    trace.add_arrivals(0, 25, prompts=(16, 3000), reply_s=1.5, batch=3, turns=2)
    trace.add_arrivals(25, 50, prompts=(2000, _LONGEST_PROMPT), reply_s=6, batch=4, turns=2)
    trace.add_arrivals(25, 55, prompts=(16, 200), reply_s=1.5, batch=2)
    trace.add_arrivals(60, 80, prompts=(16, 1000), reply_s=4, batch=48)
    trace.add_burst(_BURST_AT_S)
    return pl.DataFrame(trace.rows, infer_schema_length=None)


class _Builder:
    # Half of the time goes to prefills at most, so that queues stay short and most requests show the delay.
    _PREFILL_SHARE = 0.5
    _LONGEST_PREFILL_S = 5
    _BURST_PREFILL_S, _BURST_REPLY_S = 8, 5

    def __init__(self, speeds: Speeds) -> None:
        self.rows: list[dict[str, object]] = []
        self._speeds, self._random = speeds, np.random.default_rng(0)

    def add_arrivals(
        self, from_s: float, to_s: float, *, prompts: tuple[int, int], reply_s: float, batch: int, turns: int = 1
    ) -> None:
        """Enough to keep about `batch` requests decoding. Prompt lengths are spread evenly on a log scale."""
        speeds = self._speeds
        longest = max(min(prompts[1], speeds.context_tokens // 2, self._LONGEST_PREFILL_S / speeds.prompt_token_s), 16)
        shortest, seconds = min(prompts[0], longest / 4), to_s - from_s
        mean_prompt = (longest - shortest) / np.log(longest / shortest)
        affordable = self._PREFILL_SHARE * seconds / (mean_prompt * speeds.prompt_token_s)
        count = max(round(min(batch * seconds / reply_s / turns, affordable)), 2)
        lengths = self._random.permutation(np.geomspace(shortest, longest, count))
        for number, prompt in enumerate(lengths):
            at_s = from_s + seconds * (number + self._random.random()) / count
            self._add_session(at_s, round(prompt), reply_s, turns)

    def add_burst(self, at_s: float) -> None:
        affordable = self._BURST_PREFILL_S / self._speeds.prompt_token_s / _BURST_REQUESTS
        mean_prompt = min(max(affordable, 32), self._speeds.context_tokens / 8)
        for prompt in self._random.uniform(0.5 * mean_prompt, 1.5 * mean_prompt, _BURST_REQUESTS):
            self._add_session(at_s, round(prompt), self._BURST_REPLY_S, 1)

    def _add_session(self, at_s: float, prompt: int, reply_s: float, turns: int) -> None:
        """A later turn adds a short message, so it shows a small prefill in a long context, and the cache."""
        parents: list[int] = []
        for _ in range(turns):
            reply = round(self._random.uniform(0.5, 1.5) * reply_s / self._speeds.step_s)
            reply = max(min(reply, self._speeds.context_tokens // 8, 2000), 4)
            row = {"arrival_ns": round(at_s * SECOND), "input_tokens": max(prompt, 16), "output_tokens": reply}
            self.rows.append(
                {"id": len(self.rows), "parents": parents, "think_ns": SECOND // 3 if parents else None} | row
            )
            parents, at_s = [len(self.rows) - 1], at_s + reply_s
            prompt += reply + int(self._random.integers(20, 100))
