"""How far to believe a simulation: a 90% range for each headline figure, and the reasons not to trust it.

Two more simulations, on a faster and a slower twin, show what an error in the step time does to each figure. That is
little on an idle server and much near its capacity. The range adds what repeats of one real run differ by.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from msgspec.structs import replace

from tracekit.analysis import metrics
from tracekit.analysis.metric_table import LATENCIES, statistic_of
from tracekit.run.schema import PredictionInfo
from tracekit.sim.spec import EngineSpec
from tracekit.sim.twin import Seen, Twin
from tracekit.sim.virtual.simulate import Simulation

FIGURE_COLUMNS = (
    *("api", "status", "measured", "sent_ns", "first_token_ns", "last_token_ns", "end_ns"),
    *("output_tokens", "output_chunks", "hidden_tokens", "choices", "first_chunk_tokens"),
)
# Each spread is that of a 90% range, as a share. They were set on real GPU runs: see docs/twin.md.
_NOISE = {"ttft_p50": 0.095, "ttft_p99": 0.095, "tpot_p50": 0.037, "e2e_p50": 0.045}
_NOISE_REQUESTS = 200  # in the runs that the noise was measured on; with fewer it is larger
_STEP_SPREAD = 0.03  # a GPU's speed drifts by this much from run to run
_KV_SPREAD = 0.03  # engines keep some blocks back, and a nearly full cache makes much of that
_SPREAD_BEYOND = 0.08  # more, for each factor of e by which steps are larger than any that the fit saw
_REACH = 3  # steps up to so many times larger than the fit saw were still predicted well
_MOST_BEYOND = 0.1  # of the time that requests spend in steps
_POOR_BACKTEST = {"ttft_p50": 0.15, "ttft_p99": 0.3, "tpot_p50": 0.08, "e2e_p50": 0.1}
_FEW_HITS = 0.05
_HIT_RATIO_DOUBT = 0.03

Rerun = Callable[[EngineSpec], Simulation]


def figures_of(requests: pl.DataFrame) -> dict[str, float]:
    """As the report has them. A figure that no request has is left out."""
    ok = metrics.without_batches(requests).filter("measured", metrics.is_ok())
    values = {}
    for name in _NOISE:
        latency, statistic = name.split("_")
        values[name] = ok.select(statistic_of(LATENCIES[latency].ms, statistic)).item()
    return {name: value for name, value in values.items() if value is not None}


def judge(name: str, twin: Twin, spec: EngineSpec, simulation: Simulation, rerun: Rerun) -> PredictionInfo:
    """`simulation` ran on `spec`, which is the twin's engine after any options."""
    steps = _step_sizes(simulation)
    errors = twin.backtest.errors if twin.backtest else {}
    spread = math.hypot(_STEP_SPREAD, errors.get("tpot_p50", 0), _SPREAD_BEYOND * _mean_excess(steps, twin.seen))
    slow_spec = spec.scaled(1 + spread, 1 - _KV_SPREAD)
    if spec.cache_tokens is None and twin.seen:
        slow_spec = replace(slow_spec, cache_tokens=max(_REACH * twin.seen.cache_tokens, _longest(simulation, spec)))
    fast, slow = rerun(spec.scaled(1 / (1 + spread), 1 + _KV_SPREAD)), rerun(slow_spec)

    others = [figures_of(other.requests) for other in (fast, slow)]
    fewer = max(_NOISE_REQUESTS / max(simulation.requests["measured"].sum(), 1), 1)
    ranges = {}
    for figure, value in figures_of(simulation.requests).items():
        shifts = [0.0, *(math.log(other[figure] / value) for other in others if value and other.get(figure))]
        noise = math.hypot(_NOISE[figure] * math.sqrt(fewer), math.log1p(errors.get(figure, 0)))
        low, high = (math.exp(math.hypot(shift, noise)) for shift in (min(shifts), max(shifts)))
        ranges[figure] = (value / low, value * high)
    reasons = [*doubts_about(twin), *_beyond_the_fit(twin, steps, simulation), *_assumed(twin, spec, simulation, slow)]
    return PredictionInfo(twin=name, trusted=not reasons, reasons=reasons, ranges=ranges)


def doubts_about(twin: Twin) -> Iterator[str]:
    """The reasons not to trust any prediction of this twin."""
    for feature in twin.not_modelled:
        yield f"The server shows {feature}, which the twin does not model."
    if twin.backtest is None or twin.seen is None:
        yield "The twin was not fitted to a run, so nothing says how good it is."
        return
    errors = twin.backtest.errors
    if poor := [name for name, most in _POOR_BACKTEST.items() if abs(errors.get(name, 0)) > most]:
        misses = ", ".join(f"{name} by {errors[name]:+.0%}" for name in poor)
        yield f"The backtest was poor: the twin missed its own run's {misses}."


def _longest(simulation: Simulation, spec: EngineSpec) -> int:
    tokens = simulation.requests.select((pl.col("input_tokens") + pl.col("output_tokens")).max()).item()
    return int(tokens or 0) + spec.block_tokens


def _step_sizes(simulation: Simulation) -> pl.DataFrame:
    """Under the names of `Seen`, each with the share of the requests' time that was spent in such steps."""
    time = pl.col("count") * pl.col("first_ns") * pl.col("decodes").clip(1)
    return simulation.steps.select(
        share=time / time.sum(),
        batch="decodes",
        context_tokens="context",
        step_tokens=pl.col("decodes") + pl.col("prefill"),
    )


def _mean_excess(steps: pl.DataFrame, seen: Seen | None) -> float:
    if seen is None:
        return 0.0
    excess = pl.max_horizontal(pl.col(name) / getattr(seen, name) for name in steps.columns[1:]).clip(1).log()
    return float(steps.select((excess * pl.col("share")).sum()).item())


def _beyond_the_fit(twin: Twin, steps: pl.DataFrame, simulation: Simulation) -> Iterator[str]:
    if twin.seen is None:
        return
    prompts = simulation.requests.select(prompt_tokens="input_tokens").drop_nulls()
    prompts = prompts.with_columns(share=pl.col("prompt_tokens") / pl.sum("prompt_tokens"))
    for sizes, name, words in (
        (steps, "batch", "batches of {:,.0f} requests"),
        (steps, "context_tokens", "{:,.0f} tokens of context in a step"),
        (steps, "step_tokens", "steps of {:,.0f} tokens"),
        (prompts, "prompt_tokens", "prompts of {:,.0f} tokens"),
    ):
        seen = getattr(twin.seen, name)
        if sizes.filter(pl.col(name) > _REACH * seen)["share"].sum() > _MOST_BEYOND:
            reached = words.format(np.max(sizes[name].to_numpy()))
            yield f"The load left the range that the fit saw: it reached {reached}, and the fit saw {seen:,}."


def _assumed(twin: Twin, spec: EngineSpec, simulation: Simulation, slow: Simulation) -> Iterator[str]:
    """What the fit could not see, where this load depends on it."""
    if simulation.steps.is_empty():
        yield "No request reached the engine. The twin does not model the servers of embeddings and reranking."
    if twin.sources.get("prefill_first") == "assumed" and (simulation.steps["decodes"] > 1).any():
        yield "The fit never saw a prefill while others were decoding, so it does not know whether they wait for it."
    hit_ratio = _hit_ratio(simulation)
    if twin.sources.get("prefix_cache") == "assumed" and hit_ratio > _FEW_HITS:
        yield f"The fit saw no shared prompts, and this load counts on a cache for {hit_ratio:.0%} of its tokens."
    if spec.cache_tokens is None and twin.seen and hit_ratio - _hit_ratio(slow) > _HIT_RATIO_DOUBT:
        yield "The hit ratio depends on the KV size, which the fit could not tell. Give it with --cache-tokens."


def _hit_ratio(simulation: Simulation) -> float:
    cached, prompt = (sum(getattr(e, name) for e in simulation.engines) for name in ("cached_tokens", "prompt_tokens"))
    return float(cached / max(prompt, 1))
