"""Fits the time of a step, by least squares on relative errors.

A run never shows every kind of step. Where it is silent, the fit leans on what holds for transformers on GPUs in
general: each term has a usual size, and the curve by tokens keeps the shape of a roofline. Data outweighs both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import lsq_linear

from tracekit.analysis.steps.arrays import Flags, Floats, Ints
from tracekit.sim.fit.observed import ObservedEngine
from tracekit.sim.fit.placing import Placed, Policy
from tracekit.sim.spec import LONG_PREFILL_TOKENS, StepCost

_KNOTS = np.array([1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, *2 ** np.arange(11, 25)])
_TERMS = (
    *("per_decode", "with_prefill", "per_prompt", "per_decode_beside_prefill", "per_1k_context"),
    *("per_1k_context_short_prefill", "per_1k_context_long_prefill", "per_1m_attention"),
)
_STEP_NOISE = 0.05  # how far like steps differ
_DECODE_WEIGHT = 0.2  # a server's speed drifts, so five decode steps in a row are about one observation
_OUTLIER = 0.25  # a step that is further off than this counts for less and less
_ROUNDS = 4
_SAMPLED_DECODE_STEPS = 4000  # of each engine in each run
_STRETCHED = 1.2  # a step this much longer than the median may hold a prefill
_ROOFLINE_SHARPNESS = 1.5  # how abruptly a step goes from bound by memory to bound by arithmetic
_CURVE_FREEDOM = {0: 0.03, 1024: 0.01}  # from this many tokens, how far each knot may stray from the last
_SIGNIFICANT_DIGITS = 4


@dataclass(frozen=True)
class Intervals:
    """Of all the runs together. `features` has a column for each knot, term and part of the delay."""

    features: Floats
    duration_ms: Floats
    weight: Floats
    fold: Flags
    has_prefill: Flags
    knots: Ints


@dataclass(frozen=True)
class CostFit:
    cost: StepCost
    delay_ms: float
    delay_ms_per_1k_tokens: float
    errors: Floats  # predicted / measured - 1, for each of the intervals, fitted to or not

    def misfit(self, intervals: Intervals) -> float:
        """The negative log-likelihood, with tails heavy enough for the odd pause."""
        return float(np.sum(intervals.weight * np.log1p((self.errors / _STEP_NOISE) ** 2)))


def fold_ns(observed: ObservedEngine) -> int:
    """A run is cut into ten stretches, which belong to the backtest's two folds in turn."""
    return max(int(observed.batches.end_ns[-1] - observed.batches.end_ns[0]) // 10, 1)


def gather(runs: Sequence[ObservedEngine], placings: Sequence[Placed], policy: Policy) -> Intervals:
    largest = max(policy.step_tokens, *(int((placed.decodes + placed.prefill).max()) for placed in placings))
    knots = _KNOTS[: np.searchsorted(_KNOTS, largest) + 1]
    parts = []
    for observed, placed in zip(runs, placings, strict=True):
        weight = _weights(observed) * placed.is_known
        kept = np.flatnonzero(weight)
        steps = np.flatnonzero(weight[placed.interval])
        of_steps = _features(placed, steps, knots)
        features = of_steps[: len(kept)]
        np.add.at(features, np.searchsorted(kept, placed.interval[steps[len(kept) :]]), of_steps[len(kept) :])
        woken_by = placed.woken_by_tokens[kept]
        features = np.column_stack([features, woken_by > 0, woken_by / 1e3])
        fold = observed.batches.end_ns[kept] // fold_ns(observed) % 2 == 1
        parts.append((features, placed.duration_ms[kept], weight[kept], fold, placed.prefill[kept] > 0))
    features, duration_ms, weight, fold, has_prefill = map(np.concatenate, zip(*parts, strict=True))
    return Intervals(features, duration_ms, weight, fold, has_prefill, knots)


def _weights(observed: ObservedEngine) -> Floats:
    """Plain decode steps are sampled. The choice does not depend on the policy, so that policies can be compared."""
    batches = observed.batches
    gaps = np.diff(batches.end_ns, prepend=batches.end_ns[0])
    every = len(gaps) // _SAMPLED_DECODE_STEPS + 1
    weight = np.where(np.arange(len(gaps)) % every == 0, _DECODE_WEIGHT * every, 0.0)
    weight[gaps > _STRETCHED * np.median(gaps)] = _DECODE_WEIGHT
    weight[batches.stays.first_step] = 1
    return weight


def _features(placed: Placed, steps: Ints, knots: Ints) -> Floats:
    """The terms of `StepCost.step_ns`, each before it is multiplied by its coefficient."""
    decodes, prefill, context = placed.decodes[steps], placed.prefill[steps], placed.context[steps] / 1e3
    tokens = decodes + prefill
    right = np.searchsorted(knots, tokens).clip(1, len(knots) - 1)
    nearness = (tokens - knots[right - 1]) / (knots[right] - knots[right - 1])
    curve = np.zeros((len(steps), len(knots)))
    curve[np.arange(len(steps)), right - 1], curve[np.arange(len(steps)), right] = 1 - nearness, nearness
    has_prefill, long = prefill > 0, np.minimum(prefill / LONG_PREFILL_TOKENS, 1)
    terms = {
        "per_decode": decodes,
        "with_prefill": has_prefill,
        "per_prompt": placed.prompts[steps],
        "per_decode_beside_prefill": decodes * has_prefill,
        "per_1k_context": context * ~has_prefill,
        "per_1k_context_short_prefill": context * has_prefill * (1 - long),
        "per_1k_context_long_prefill": context * long,
        "per_1m_attention": placed.attention[steps] / 1e6,
    }
    return np.column_stack([curve, *(terms[name] for name in _TERMS)])


def fit_cost(intervals: Intervals, policy: Policy, delay_doubt_ms: float, chosen: Flags | None = None) -> CostFit:
    """From all the intervals, or the chosen ones. `delay_doubt_ms` says how firm the policy's delay is."""
    features, duration_ms, knots = intervals.features, intervals.duration_ms, intervals.knots
    weight = intervals.weight if chosen is None else intervals.weight * chosen
    usual_rows, usual_values = _usual(intervals, policy, delay_doubt_ms)
    least = np.zeros(features.shape[1])
    least[len(knots) + _TERMS.index("per_decode")] = -np.inf  # a decode's token may cost less than a prompt's
    predicted_ms, trust = duration_ms, np.ones(len(weight))
    for _ in range(_ROUNDS):
        scale = np.sqrt(weight * trust) / (_STEP_NOISE * predicted_ms)
        rows = np.vstack([features * scale[:, None], usual_rows])
        values = np.r_[duration_ms * scale, usual_values]
        solution = _bounded_least_squares(rows, values, least)
        predicted_ms = np.maximum(features @ solution, 1e-3)
        trust = 1 / (1 + ((duration_ms / predicted_ms - 1) / _OUTLIER) ** 2)
    rounded = [float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in solution.round(9)]
    curve = dict(zip(knots.tolist(), rounded, strict=False))
    cost = StepCost(by_tokens=curve, **dict(zip(_TERMS, rounded[len(knots) :], strict=False)))
    return CostFit(cost, rounded[-2], rounded[-1], predicted_ms / duration_ms - 1)


def _bounded_least_squares(rows: Floats, values: Floats, least: Floats) -> Floats:
    """Through the normal equations, since there are thousands of rows and thirty columns."""
    norms = np.linalg.norm(rows, axis=0)
    rows = rows / norms
    lower = np.linalg.cholesky(rows.T @ rows + 1e-12 * np.eye(len(norms)))
    reduced = solve_triangular(lower, rows.T @ values, lower=True)
    return np.asarray(np.maximum(lsq_linear(lower.T, reduced, (least, np.inf), "bvls").x / norms, least))


def _usual(intervals: Intervals, policy: Policy, delay_doubt_ms: float) -> tuple[Floats, Floats]:
    """What is expected before the data, as more rows of the least squares, each divided by its spread."""
    knots = intervals.knots
    alone_ms, token_ms = _rough_speeds(intervals)
    names = [*knots.tolist(), *_TERMS, "delay", "delay_per_1k"]
    rows, values = [], []

    def expect(weights: dict[int | str, float], value: float, spread: float) -> None:
        rows.append([weights.get(name, 0) / spread for name in names])
        values.append(value / spread)

    roofline = (alone_ms**_ROOFLINE_SHARPNESS + (token_ms * knots) ** _ROOFLINE_SHARPNESS) ** (1 / _ROOFLINE_SHARPNESS)
    expect({1: 1}, alone_ms, alone_ms)
    for at in range(1, len(knots)):
        freedom = [share for tokens, share in _CURVE_FREEDOM.items() if tokens <= knots[at - 1]][-1]
        expect({names[at]: 1 / roofline[at], names[at - 1]: -1 / roofline[at - 1]}, 0, freedom)
    expect({"per_decode": 1}, 0.0005 * alone_ms, 0.0005 * alone_ms)  # sampling, and the engine's own bookkeeping
    expect({"with_prefill": 1}, 0, 0.15 * alone_ms)  # such a step leaves the fully captured CUDA graph
    expect({"per_prompt": 1}, 0, 0.005 * alone_ms)
    expect({"per_decode_beside_prefill": 1}, 0, 0.002 * alone_ms)
    # 1,000 tokens of KV are 0.2% to 0.8% of the weights in models with grouped attention, and a step reads both.
    expect({"per_1k_context": 1}, 0.005 * alone_ms, 0.003 * alone_ms)
    expect({"per_1k_context_short_prefill": 1, "per_1k_context": -1}, 0, 0.01 * alone_ms)
    expect({"per_1k_context_long_prefill": 1, "per_1k_context_short_prefill": -1}, 0, 0.01 * alone_ms)
    # A million pairs take the arithmetic of 20 to 35 tokens, from 70B down to 8B.
    expect({"per_1m_attention": 1}, 30 * token_ms, 15 * token_ms)
    expect({"delay": 1}, policy.delay_ms, delay_doubt_ms)
    expect({"delay_per_1k": 1}, policy.delay_ms_per_1k_tokens, 1.0)
    return np.array(rows), np.array(values)


def _rough_speeds(intervals: Intervals) -> tuple[float, float]:
    """The ms of a step with a small batch, and of a token in the largest prefills."""
    curve = intervals.features[:, : len(intervals.knots)]
    steps = curve.sum(axis=1)
    step_ms, tokens = intervals.duration_ms / steps, curve @ intervals.knots / steps
    alone_ms = float(np.quantile(step_ms[tokens <= np.quantile(tokens, 0.1)], 0.5))
    prefills = np.flatnonzero(intervals.has_prefill)
    largest = prefills[tokens[prefills] >= np.quantile(tokens[prefills], 0.8)]
    beyond = np.maximum(step_ms[largest] ** _ROOFLINE_SHARPNESS - alone_ms**_ROOFLINE_SHARPNESS, 0)
    token_ms = float(np.median(beyond ** (1 / _ROOFLINE_SHARPNESS) / tokens[largest]))
    return alone_ms, max(token_ms, alone_ms / 10_000)
