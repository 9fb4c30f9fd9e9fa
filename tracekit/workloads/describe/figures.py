"""The figures by which a workload is held against the trace that it describes."""

import math
from typing import NamedTuple

import polars as pl

from tracekit.common.units import SECOND

LENGTH_TOLERANCE, HIT_TOLERANCE = 0.1, 0.03


class KeyFigures(NamedTuple):
    """Each is NaN where the trace does not give it."""

    requests_per_s: float
    input_p50: float
    input_p90: float
    output_p50: float
    output_p90: float
    ideal_hit_ratio: float


LABELS = ("requests/s", "input p50", "input p90", "output p50", "output p90", "ideal hit ratio")


def key_figures(requests: pl.DataFrame, duration_ns: float) -> KeyFigures:
    """Of requests with `prompt_tokens`, `output_tokens` and `hit_tokens`. No workload has a reply of no tokens."""
    lengths = [
        tokens.quantile(share, "linear").alias(f"{number} {share}")
        for number, tokens in enumerate((pl.col("prompt_tokens"), pl.col("output_tokens").clip(1)))
        for share in (0.5, 0.9)
    ]
    figures = requests.select(*lengths, pl.sum("hit_tokens") / pl.sum("prompt_tokens")).fill_null(math.nan).row(0)
    return KeyFigures(requests.height * SECOND / duration_ns, *figures)


def misses(made: KeyFigures, wanted: KeyFigures) -> list[float]:
    """How far off each figure is, where 1 is as far as it may be."""
    *relative, _ = (one / other - 1 if other else 0 for one, other in zip(made, wanted, strict=True))
    errors = [*(error / LENGTH_TOLERANCE for error in relative), (made[-1] - wanted[-1]) / HIT_TOLERANCE]
    return [0 if math.isnan(error) else error for error in errors]
