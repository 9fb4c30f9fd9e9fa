"""Learns the batch limit and the KV size from the times that requests had to wait, and from cache misses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Flags, Ints, covering, running_total
from tracekit.sim.fit.observed import ObservedEngine
from tracekit.sim.fit.placing import Placed, Policy, cached_tokens

_GRACE_STEPS = 3  # a request that waits no longer than this may only have been slow to arrive
_LEAST_BLOCKED_STEPS = 10
_MOSTLY = 0.6
_NEARLY_FULL = 0.8  # of the KV cache: whatever is left cannot take the next prompt
_LEAST_MISSES = 5
_HIT = 0.9  # of what the turn before left in the cache


@dataclass(frozen=True)
class Limits:
    batch_size: int | None
    cache_tokens: int | None
    cache_tokens_held: int  # the most that the cache is known to have held


def learn_limits(
    runs: Sequence[ObservedEngine], placings: Sequence[Placed], policy: Policy, said_cache_tokens: int | None
) -> Limits:
    """Null for a limit that the runs did not reach."""
    is_blocked = np.concatenate([_blocked_steps(*pair) for pair in zip(runs, placings, strict=True)])
    running = np.concatenate([observed.batches.running for observed in runs])
    in_use = np.concatenate([_tokens_in_use(observed, policy) for observed in runs])
    has_preempted = sum(observed.is_return.sum() for observed in runs) >= _LEAST_MISSES
    batch_size = cache_tokens = None
    if is_blocked.sum() >= _LEAST_BLOCKED_STEPS:
        # A place is free for a step or two before the next request takes it.
        batch_is_full = np.mean(running[is_blocked] >= running.max() - 1) > _MOSTLY
        cache_is_full = np.mean(in_use[is_blocked] > _NEARLY_FULL * (said_cache_tokens or in_use.max())) > _MOSTLY
        if batch_is_full and not has_preempted and not (said_cache_tokens and cache_is_full):
            batch_size = int(running.max())
        elif cache_is_full or has_preempted:
            cache_tokens = int(in_use.max())
    distance, is_hit = map(np.concatenate, zip(*(_reuses(observed, policy) for observed in runs), strict=True))
    held = int(max(in_use.max(), np.quantile(distance[is_hit], 0.95) if is_hit.any() else 1))
    if cache_tokens is None and policy.prefix_cache and (evicts_at := _eviction_distance(distance, is_hit)):
        cache_tokens = max(evicts_at, int(in_use.max()))
    return Limits(batch_size, cache_tokens, held)


def _blocked_steps(observed: ObservedEngine, placed: Placed) -> Flags:
    """The steps that only decoded, though a request had long been waiting."""
    steps = len(observed.batches.end_ns)
    since, until = placed.earliest_interval + _GRACE_STEPS, placed.first_interval
    waited = (since < until) & ~observed.is_return
    is_waited_in = covering(since[waited], until[waited], np.ones(waited.sum()), steps) > 0.5
    return np.asarray(is_waited_in & (placed.prefill[:steps] == 0) & placed.is_known)


def _tokens_in_use(observed: ObservedEngine, policy: Policy) -> Ints:
    """At each step. What conversations found cached at their first turn is taken to be one prefix, stored once."""
    batches, stays = observed.batches, observed.batches.stays
    shared = shared_tokens(observed, policy)
    counted_again = covering(stays.first_step + 1, stays.last_step + 1, shared, len(batches.end_ns))
    counted_again *= 1 - 1 / batches.running.clip(1)
    in_use = batches.context_tokens - counted_again + batches.running * policy.block_tokens / 2
    return np.asarray(in_use * (batches.decodes > 0), np.int64)


def shared_tokens(observed: ObservedEngine, policy: Policy) -> Ints:
    """For each stay: the start of its prompt that it has in common with other conversations."""
    requests = observed.requests.select("session", "sent_ns", cached=cached_tokens(observed, policy))
    at_first_turn = pl.col("cached").sort_by("sent_ns").first().over("session")
    return requests.select(pl.min_horizontal("cached", at_first_turn)).to_series().to_numpy()


def _reuses(observed: ObservedEngine, policy: Policy) -> tuple[Ints, Flags]:
    """For each later turn: the tokens that the cache had to hold to keep its history, and whether it did."""
    batches = observed.batches
    if not observed.requests["cached"].count():
        return np.zeros(0, np.int64), np.zeros(0, np.bool_)
    requests = observed.requests.with_columns(step=batches.stays.first_step, shared=shared_tokens(observed, policy))
    requests = requests.filter(~observed.is_return).sort("end_ns").with_row_index("place")
    requests = requests.with_columns(
        own=pl.col("input_tokens") - pl.col("shared") + pl.col("output_tokens").fill_null(0),
        next_turn=pl.col("place").shift(-1).over("session").fill_null(pl.len()),
        turn_before=pl.col("place").shift().over("session"),
        before_ns=pl.col("end_ns").shift().over("session"),
    )
    turns = requests.filter(
        pl.col("before_ns") <= pl.col("sent_ns"), pl.col("ideal") > pl.col("shared") + 4 * policy.block_tokens
    )
    own, next_turn, step = requests["own"].to_numpy(), requests["next_turn"].to_numpy(), turns["step"].to_numpy()
    ended_by_then = np.searchsorted(requests["end_ns"], batches.end_ns[step])
    # The conversations that were used since its turn before, each at its latest length.
    used_since = [
        own[since:until][next_turn[since:until] >= until].sum()
        for since, until in zip(turns["turn_before"], ended_by_then, strict=True)
    ]
    is_hit = turns["cached"] + policy.block_tokens >= _HIT * turns["ideal"]
    return np.array(used_since, np.int64) + _tokens_in_use(observed, policy)[step], is_hit.to_numpy()


def _eviction_distance(distance: Ints, is_hit: Flags) -> int | None:
    """The distance that best parts the hits from the misses, if one does."""
    misses = int(np.sum(~is_hit))
    if misses < _LEAST_MISSES:
        return None
    order = np.argsort(distance)
    hits_within = running_total(is_hit[order])
    wrong = (np.arange(len(hits_within)) - hits_within) + (hits_within[-1] - hits_within)
    cut = int(np.argmin(wrong))
    if not 0 < cut < len(order) or wrong[cut] > misses / 2:
        return None
    return int(distance[order[cut - 1 : cut + 1]].mean())
