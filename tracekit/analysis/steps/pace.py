"""How long a replica's steps take when they only decode."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracekit.analysis.steps.arrays import Flags, Floats, Ints, Numbers
from tracekit.analysis.steps.bunches import Batches

STRETCHED = 1.5  # times a step's decoding time: beyond jitter, and less than any prefill that fills a step's budget
_LEAST_STEPS = 20
_BINS_PER_DOUBLING = 4
_FULL_WEIGHT_STEPS = 30  # so that the commonest batch size does not decide the fit alone


@dataclass(frozen=True)
class Pace:
    fixed_ns: float
    per_decode_ns: float
    per_context_token_ns: float

    @property
    def least_ns(self) -> float:
        """A step for one request with no context."""
        return self.fixed_ns + self.per_decode_ns

    def step_ns(self, decodes: Numbers | float, context_tokens: Numbers | float) -> Floats:
        return np.asarray(self.fixed_ns + self.per_decode_ns * decodes + self.per_context_token_ns * context_tokens)


def fit_pace(batches: Batches, duration_ns: Ints, is_awaited: Flags) -> Pace:
    """`is_awaited` marks the steps during which some request had yet to begin, so that they may hold a prefill."""
    is_decoding = batches.decodes > 0
    no_first_token = is_decoding.copy()
    no_first_token[batches.stays.first_step] = False
    candidates = (no_first_token & ~is_awaited, no_first_token)
    surest = next((steps for steps in candidates if steps.sum() >= _LEAST_STEPS), is_decoding)
    if not surest.any():
        return Pace(0.0, 0.0, 0.0)
    pace = _fit(batches, duration_ns, surest)
    # A full batch always has requests waiting, so its steps are let in once there is a pace to hold them against.
    plain = no_first_token & (duration_ns < STRETCHED * pace.step_ns(batches.decodes, batches.context_tokens))
    return _fit(batches, duration_ns, plain | surest)


def _fit(batches: Batches, duration_ns: Ints, chosen: Flags) -> Pace:
    """Least relative squares, over the medians of steps that are alike."""
    steps = pl.DataFrame(
        {"decodes": batches.decodes[chosen], "context": batches.context_tokens[chosen], "ns": duration_ns[chosen]}
    )
    bins = ((pl.col("decodes", "context") + 1).log(2) * _BINS_PER_DOUBLING).cast(pl.Int32).name.suffix("_bin")
    cells = steps.group_by(bins).agg(pl.col("decodes", "context", "ns").median(), steps=pl.len()).sort(pl.all())
    decodes, context, ns, count = cells.select("decodes", "context", "ns", "steps").to_numpy().T
    terms = np.column_stack([np.ones(len(ns)), decodes, context])
    evidence = np.sqrt(np.minimum(count, _FULL_WEIGHT_STEPS))
    expected = np.full(len(ns), max(np.quantile(ns, 0.5, weights=count, method="inverted_cdf"), 1.0))
    for _ in range(5):
        # A cell of a few steps can be all pause, so one that is far off counts for little.
        weights = evidence / expected / np.sqrt(1 + ((ns / expected - 1) / 0.1) ** 2)
        coefficients = _nonnegative_fit(terms * weights[:, None], ns * weights)
        expected = np.maximum(terms @ coefficients, 1.0)
    return Pace(*map(float, coefficients))


def _nonnegative_fit(terms: Floats, values: Floats) -> Floats:
    """Every choice of terms is tried, the fewest first. scipy's solver takes longer to import than a report to make."""
    fits = []
    for chosen in ([0], [0, 2], [0, 1], [0, 1, 2]):
        fits.append(coefficients := np.zeros(terms.shape[1]))
        coefficients[chosen] = np.linalg.lstsq(terms[:, chosen], values)[0]
    possible = (fit for fit in fits if (fit >= 0).all())
    return min(possible, key=lambda fit: round(float(np.sum((terms @ fit - values) ** 2)), 9))
