"""Learns how long a request takes to reach the engine, and how many steps the engine plans ahead.

A request that joined step 7 of an engine that plans one step ahead came while step 5 ran. Each request that did not
have to queue so brackets the delay. A lag and a delay differ after a long step: only the lag makes a request miss it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.special import expit

from tracekit.analysis.steps.arrays import Floats, running_total
from tracekit.common.units import MS
from tracekit.sim.fit.observed import ObservedEngine
from tracekit.sim.fit.placing import Placed

_LAGS = (0, 1, 2)
_DELAYS_MS = np.r_[0:8:0.5, np.geomspace(8, 1000, 70)]
_DELAYS_MS_PER_1K_TOKENS = (0, 0.5, 1, 2, 3, 5, 8)  # a tokenizer does about a million tokens a second
_JITTERS_MS = (0.5, 2, 6)
_QUEUED_SHARE = 0.02  # of the requests that seemed not to queue, and did
_LAG_EVIDENCE = 3.0  # in log-likelihood, that each step of lag must earn
_LEAST_REQUESTS, _MOST_REQUESTS = 5, 400
_USUAL_DELAY_MS = 5.0


@dataclass(frozen=True)
class Admission:
    lag_steps: int = 0
    delay_ms: float = _USUAL_DELAY_MS
    delay_ms_per_1k_tokens: float = 0.0
    doubt_ms: float = 2 * _USUAL_DELAY_MS
    is_seen: bool = False


def learn_admission(runs: Sequence[ObservedEngine], placings: Sequence[Placed], step_tokens: int) -> Admission:
    parts = [_waits_ms(observed, placed, step_tokens) for observed, placed in zip(runs, placings, strict=True)]
    waits_ms, tokens = map(np.concatenate, zip(*parts, strict=True))
    if len(tokens) < _LEAST_REQUESTS:
        return Admission()
    every = len(tokens) // _MOST_REQUESTS + 1
    waits_ms, tokens = waits_ms[::every], tokens[::every]
    likelihoods = {}
    for lag, per_1k, jitter_ms in product(_LAGS, _DELAYS_MS_PER_1K_TOKENS, _JITTERS_MS):
        delays_ms = _DELAYS_MS[:, None] + per_1k * tokens / 1e3
        in_time, too_early = (expit((waits_ms[:, back] - delays_ms) / jitter_ms) for back in (lag, lag + 1))
        log_likelihood = np.log(in_time - too_early + _QUEUED_SHARE).sum(axis=1)
        likelihoods[lag, per_1k, jitter_ms] = log_likelihood - _LAG_EVIDENCE * lag - per_1k  # simpler first
    lag, per_1k, _ = best = max(likelihoods, key=lambda key: likelihoods[key].max())
    # A shorter delay is the likelier, where the brackets leave it open.
    belief = np.exp(likelihoods[best] - likelihoods[best].max()) * np.gradient(_DELAYS_MS) / (_DELAYS_MS + 1)
    delay_ms = float(np.average(_DELAYS_MS, weights=belief))
    doubt_ms = float(np.sqrt(np.average((_DELAYS_MS - delay_ms) ** 2, weights=belief)))
    return Admission(lag, delay_ms, per_1k, max(doubt_ms, 0.5), is_seen=True)


def _waits_ms(observed: ObservedEngine, placed: Placed, step_tokens: int) -> tuple[Floats, Floats]:
    """From each request's sending to the start of its first step, of the step before, and so on; and its tokens."""
    batches, first, back = observed.batches, placed.first_interval, len(_LAGS) + 1
    visible = slice(len(batches.end_ns))
    # After a full step it may have queued, and after an idle time it waited for no step.
    is_plain = (batches.running > 0) & (placed.decodes[visible] + placed.prefill[visible] < step_tokens)
    is_plain &= np.bincount(placed.interval) == 1
    unplain = running_total(~is_plain)
    tells = (first >= back) & ~observed.is_return & (batches.running[first] > 0)
    tells &= unplain[first] == unplain[(first - back + 1).clip(0)]
    starts_ns = batches.end_ns[first[tells, None] - 1 - np.arange(back)]
    return (starts_ns - batches.stays.ready_ns[tells, None]) / MS, observed.column("input_tokens")[tells].astype(float)
