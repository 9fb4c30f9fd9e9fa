"""Holds each replica's pace against that of the others which serve the same model."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Flags, Floats
from tracekit.analysis.steps.find import Replica, Steps

SLOWER = 1.2  # identical GPUs differ by a few percent, and a fitted pace is off by as much again
_LEAST_STEPS = 20  # for a pace to be trusted
_SMOOTHED_STEPS = 31  # a slow spell must last half as many steps, so that a pause is none
_REFERENCE_QUANTILE = 0.25  # of the replicas' paces: a healthy one, even if most are slow


@dataclass(frozen=True)
class Slowness:
    """By step."""

    drift: Floats  # its steps' time just then, over what its own pace says
    factor: Floats  # its steps' time just then, over the others'. 1 unless it is notably slower


def compare_replicas(steps: Steps) -> dict[str, Slowness]:
    """Only replicas that have a peer are in it."""
    served = steps.requests.group_by("replica").agg(pl.col("model").mode().sort().first())
    model_of = dict(served.iter_rows())
    by_model: dict[str | None, list[Replica]] = {}
    for replica in steps.replicas:
        if np.count_nonzero(_is_plain(replica)) >= _LEAST_STEPS:
            by_model.setdefault(model_of[replica.name], []).append(replica)
    return {name: own for peers in by_model.values() if len(peers) > 1 for name, own in _compare(peers).items()}


def _compare(peers: list[Replica]) -> dict[str, Slowness]:
    # At the lightest of their usual loads, since a busier replica has also seen that, and the reverse is not so.
    loads = [
        (np.median(peer.batches.context_tokens[_is_plain(peer)]), np.median(peer.batches.decodes[_is_plain(peer)]))
        for peer in peers
    ]
    context, decodes = min(loads)
    paces_ns = [float(peer.pace.step_ns(float(decodes), float(context))) for peer in peers]
    reference_ns = max(float(np.quantile(paces_ns, _REFERENCE_QUANTILE, method="lower")), 1.0)
    slowness = {}
    for peer, pace_ns in zip(peers, paces_ns, strict=True):
        drift = _drift(peer)
        factor = drift * pace_ns / reference_ns
        slowness[peer.name] = Slowness(drift, np.where(factor >= SLOWER, factor, 1.0))
    return slowness


def _drift(replica: Replica) -> Floats:
    plain = np.flatnonzero(_is_plain(replica))
    ratios = pl.Series(replica.duration_ns[plain] / np.maximum(replica.decode_ns[plain], 1))
    smoothed = ratios.rolling_median(_SMOOTHED_STEPS, min_samples=1, center=True).to_numpy()
    return np.asarray(np.interp(np.arange(len(replica.duration_ns)), plain, smoothed))


def _is_plain(replica: Replica) -> Flags:
    is_plain = replica.batches.decodes > 0
    is_plain[replica.prefills.pieces.step] = False
    return is_plain
