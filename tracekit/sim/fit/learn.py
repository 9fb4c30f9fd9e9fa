"""From runs to a twin: first the engine's policy, then the time of its steps, its limits, and the backtest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tracekit.common.errors import InputError
from tracekit.run.read import Run
from tracekit.run.schema import EngineInfo
from tracekit.sim.fit.admission import Admission, learn_admission
from tracekit.sim.fit.backtest import backtest
from tracekit.sim.fit.limits import learn_limits
from tracekit.sim.fit.observed import ObservedEngine, observe
from tracekit.sim.fit.placing import Placed, Policy, place
from tracekit.sim.fit.step_cost import CostFit, Intervals, fit_cost, gather
from tracekit.sim.spec import BLOCK_TOKENS, EngineSpec
from tracekit.sim.twin import Seen, Source, Twin

_LEAST_REQUESTS, _LEAST_DECODE_STEPS = 5, 50
_USUAL_STEP_TOKENS = 2048  # the smallest of vLLM's and SGLang's defaults
_STEP_TOKENS = [2**power for power in range(6, 18)]
_FINER = (1.2, 1.08, 1.03)  # then the search narrows by these factors, for a budget that is no power of two
_EVIDENCE = 8.0  # in log-likelihood: how much better than the usual choice another must fit
_OVERFULL_MISFIT = 4.0  # what a prompt that ended sooner than a budget allows counts against it
_LEAST_OVERLAPS = 3  # prefills while others decode, to tell whether those wait
# Of those prefills. A busy front end blurs SGLang's into the steps beside them, until only a sixth stand alone, while
# under 5% of vLLM's ever seem to.
_PREFILL_FIRST_SHARE = 0.1
_LEAST_SHARING = 0.05  # of the prompt tokens, to tell whether there is a prefix cache
_MOST_LOST = 0.01  # of a recording's requests; more would make its batches look smaller than they were
_SPECULATIVE_TOKENS_PER_CHUNK = 1.25


@dataclass(frozen=True)
class _Trial:
    """How well one policy explains the runs."""

    policy: Policy
    placings: list[Placed]
    intervals: Intervals
    fit: CostFit
    misfit: float


def learn(runs: Sequence[Run]) -> Twin:
    said = runs[0].info.target.engine
    engines = [engine for run in runs for engine in observe(run)]
    requests = pl.concat(engine.requests.filter(~engine.is_return) for engine in engines)
    _require_enough(runs, engines)
    sources: dict[str, Source] = {}

    prefill_first = _prefills_first(engines)
    sources["prefill_first"] = "assumed" if prefill_first is None else "behaviour"
    if prefill_first is None:
        prefill_first = runs[0].info.target.server == "sglang"
    policy = Policy(prefill_first, said.step_tokens or _USUAL_STEP_TOKENS, said.block_tokens or _block_tokens(requests))
    policy, sources["prefix_cache"] = _with_prefix_cache(engines, requests, policy)
    admission = Admission()
    for _ in range(2):  # the budget and the delay each help to find the other
        policy = _with_admission(policy, admission)
        trial, sources["step_tokens"] = _best_budget(engines, policy, admission, said)
        admission = learn_admission(engines, trial.placings, trial.policy.step_tokens)
    trial = _try(engines, _with_admission(trial.policy, admission), admission)
    policy = trial.policy

    limits = learn_limits(engines, trial.placings, policy, said.kv_tokens)
    sources["batch_size"] = "behaviour" if limits.batch_size else "server" if said.max_running else "assumed"
    sources["cache_tokens"] = "server" if said.kv_tokens else "behaviour" if limits.cache_tokens else "assumed"
    spec = EngineSpec(
        step_ms=trial.fit.cost,
        step_tokens=policy.step_tokens,
        batch_size=limits.batch_size or said.max_running,
        cache_tokens=said.kv_tokens or limits.cache_tokens,
        block_tokens=policy.block_tokens,
        context_tokens=runs[0].info.target.context_tokens,
        prefix_cache=policy.prefix_cache,
        prefill_first=policy.prefill_first,
        admit_lag_steps=policy.admit_lag_steps,
        delay_ms=trial.fit.delay_ms,
        delay_ms_per_1k_tokens=trial.fit.delay_ms_per_1k_tokens,
    )
    largest_step = max(int((placed.decodes + placed.prefill).max()) for placed in trial.placings)
    models = requests["model"].drop_nulls().unique().to_list()
    return Twin(
        server=runs[0].info.target.server,
        model=models[0] if len(models) == 1 else None,
        runs=[run.path.resolve().name for run in runs],
        engine=spec,
        sources=sources,
        seen=Seen(
            batch=max(int(placed.decodes.max()) for placed in trial.placings),
            context_tokens=max(int(placed.context.max()) for placed in trial.placings),
            step_tokens=min(largest_step, policy.step_tokens),
            prompt_tokens=max(int(requests["input_tokens"].to_numpy().max()), 1),
            cache_tokens=limits.cache_tokens_held,
        ),
        backtest=backtest(engines, spec, trial.intervals, policy, admission.doubt_ms),
        not_modelled=sorted({reason for run in runs for reason in _not_modelled(run, requests, models)}),
    )


def _require_enough(runs: Sequence[Run], engines: Sequence[ObservedEngine]) -> None:
    decode_steps = sum(np.count_nonzero(engine.batches.decodes[engine.is_whole]) for engine in engines)
    replies = sum(np.count_nonzero(engine.is_whole[engine.batches.stays.first_step]) for engine in engines)
    if replies < _LEAST_REQUESTS or decode_steps < _LEAST_DECODE_STEPS:
        raise InputError(
            f"Too little to fit: {replies:,} streamed replies and {decode_steps:,} decode steps."
            f' A twin needs at least {_LEAST_REQUESTS} and {_LEAST_DECODE_STEPS}. "tracekit fit --url URL" makes a run.'
        )
    setups = {(run.info.target.server, run.info.target.engine.kv_tokens) for run in runs}
    if len({server for server, _ in setups}) > 1 or len({kv for _, kv in setups if kv}) > 1:
        raise InputError("These runs are of different servers, or of different KV sizes. Fit each on its own.")


def _prefills_first(engines: Sequence[ObservedEngine]) -> bool | None:
    """Whether running streams got no token in the steps that ended prefills. None if that never came up."""
    overlaps = waits = 0
    for engine in engines:
        steps = np.unique(engine.batches.stays.first_step)
        steps = steps[engine.batches.running[steps] > 0]
        overlaps += len(steps)
        waits += int(np.count_nonzero(engine.batches.decodes[steps] == 0))
    return None if overlaps < _LEAST_OVERLAPS else waits > max(_PREFILL_FIRST_SHARE * overlaps, 1)


def _block_tokens(requests: pl.DataFrame) -> int:
    """Hits come in whole blocks."""
    hits = requests["cached"].drop_nulls().unique().to_list()
    return math.gcd(*hits) if len(hits) > _LEAST_REQUESTS else BLOCK_TOKENS


def _with_prefix_cache(
    engines: Sequence[ObservedEngine], requests: pl.DataFrame, policy: Policy
) -> tuple[Policy, Source]:
    prompt, ideal, cached = requests.select(pl.col("input_tokens", "ideal", "cached").sum()).row(0)
    if cached > _LEAST_SHARING * max(ideal, 1):
        return policy, "behaviour"
    if ideal < _LEAST_SHARING * prompt:
        return policy, "assumed"
    without = replace(policy, prefix_cache=False)
    if requests["cached"].count():
        return without, "behaviour"
    with_misfit, without_misfit = (_try(engines, each, Admission()).misfit for each in (policy, without))
    return without if without_misfit < with_misfit - _EVIDENCE else policy, "behaviour"


def _with_admission(policy: Policy, admission: Admission) -> Policy:
    return replace(
        policy,
        admit_lag_steps=admission.lag_steps,
        delay_ms=admission.delay_ms,
        delay_ms_per_1k_tokens=admission.delay_ms_per_1k_tokens,
    )


def _try(engines: Sequence[ObservedEngine], policy: Policy, admission: Admission) -> _Trial:
    placings = [place(engine, policy) for engine in engines]
    intervals = gather(engines, placings, policy)
    fit = fit_cost(intervals, policy, admission.doubt_ms)
    misfit = fit.misfit(intervals) + _OVERFULL_MISFIT * sum(placed.overfull for placed in placings)
    return _Trial(policy, placings, intervals, fit, misfit)


def _best_budget(
    engines: Sequence[ObservedEngine], policy: Policy, admission: Admission, said: EngineInfo
) -> tuple[_Trial, Source]:
    def try_budget(step_tokens: int) -> _Trial:
        return _try(engines, replace(policy, step_tokens=step_tokens), admission)

    if said.step_tokens:
        return try_budget(said.step_tokens), "server"
    trials: dict[int, _Trial] = {}
    for step_tokens in _STEP_TOKENS:
        trial = trials[step_tokens] = try_budget(step_tokens)
        is_never_full = all((placed.decodes + placed.prefill).max() < step_tokens for placed in trial.placings)
        if is_never_full and step_tokens >= _USUAL_STEP_TOKENS:
            break  # and any larger budget would explain the runs in the same way
    round_one = best = min(trials.values(), key=_misfit)
    if len(full_steps := np.concatenate([engine.full_steps for engine in engines])):
        best = min(best, try_budget(int(np.median(full_steps))), key=_misfit)
    if trials[max(trials)].misfit < best.misfit + _EVIDENCE:
        plausible = [tokens for tokens, trial in trials.items() if trial.misfit < best.misfit + _EVIDENCE]
        return trials[min(tokens for tokens in plausible if tokens >= _USUAL_STEP_TOKENS)], "assumed"
    for factor in _FINER:
        around = [try_budget(round(best.policy.step_tokens * change)) for change in (factor, 1 / factor)]
        best = min(best, *around, key=_misfit)
    return best if best.misfit < round_one.misfit - _EVIDENCE else round_one, "behaviour"


def _misfit(trial: _Trial) -> float:
    return trial.misfit


def _not_modelled(run: Run, requests: pl.DataFrame, models: list[str]) -> Iterator[str]:
    said = run.info.target.engine
    streamed = pl.col("output_tokens") - pl.col("hidden_tokens").fill_null(0)
    tokens, chunks = requests.select(streamed.sum(), pl.col("output_chunks").sum()).row(0)
    if said.speculative:
        yield "speculative decoding"
    elif tokens > _SPECULATIVE_TOKENS_PER_CHUNK * chunks:
        yield "several tokens in a chunk, as with speculative decoding"
    if said.separate_prefill:
        yield "separate prefill servers"
    if said.cache_offload:
        yield "cache offload"
    if run.info.recording and run.info.recording.lost > _MOST_LOST * requests.height:
        yield "requests that the recording lost"
    if len(models) > 1:
        yield "several models"
