"""Random counts and times, as a workload file or an option writes them."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import ArrayLike, NDArray

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TIME_NS, MAX_TOKENS
from tracekit.common.units import parse_time
from tracekit.trace.ids import Ints

Amount = int | float | str
Draw = Callable[[np.random.Generator, int], Ints]


class Spread(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A mean with a shape, a list of values, or percentiles. Draws beyond min or max are moved to them."""

    mean: Amount | None = None
    sd: Annotated[Amount, Meta(description="The standard deviation. An exponential needs none.")] | None = None
    shape: Literal["lognormal", "normal", "exponential"] = "lognormal"
    values: Annotated[list[Amount], Meta(min_length=1)] | None = None
    weights: list[Annotated[float, Meta(ge=0, le=1e18)]] | None = None
    percentiles: (
        Annotated[dict[str, Amount], Meta(description="The value at each percentile, from 0 to 100.")] | None
    ) = None
    min: Amount | None = None
    max: Amount | None = None


Distribution = Amount | Spread
"""`500` always, `"100..900"` evenly, `"500+-200"` lognormal with that mean and standard deviation, or a table."""


def counts(given: Distribution, key: str, least: int = 1) -> Draw:
    def parse(amount: Amount, *, zero_ok: bool) -> float:
        try:
            number = float(amount)
        except (ValueError, OverflowError):
            raise InputError(f"{key}: {amount!r} is not a count. Write it like 500, 100..900 or 500+-200.") from None
        if not (low := 0 if zero_ok else least) <= number <= MAX_TOKENS:
            raise InputError(f"{key}: {amount!r} is out of range. Give a count from {low} to {MAX_TOKENS:,}.")
        return number

    return _draw(given, key, parse, least, MAX_TOKENS)


def times(given: Distribution, key: str) -> Draw:
    """In nanoseconds."""
    return _draw(given, key, lambda amount, zero_ok: parse_time(amount, key, zero_ok=True), 0, MAX_TIME_NS)


def _draw(given: Distribution, key: str, parse: Callable[..., float], least: float, most: float) -> Draw:
    if isinstance(given, str) and len(ends := given.split("..")) == 2:
        low, high = (round(parse(end, zero_ok=False)) for end in ends)
        if low > high:
            raise InputError(f"{key}: {given!r} runs backwards. Put the smaller end first.")
        return lambda rng, size: rng.integers(low, high, size, endpoint=True)
    if not isinstance(given, Spread):
        mean, *sd = re.split(r"\+-|±", str(given), maxsplit=1)
        given = Spread(mean, sd[0] if sd else 0)
    least = least if given.min is None else parse(given.min, zero_ok=False)
    most = most if given.max is None else parse(given.max, zero_ok=False)
    if least > most:
        raise InputError(f"{key}: min is above max. Swap them.")
    unbounded = _shaped(given, key, parse)
    # Rounding up or down at random keeps the mean: 2.5 turns is 2 or 3.
    return lambda rng, size: np.floor(unbounded(rng, size).clip(least, most) + rng.random(size) * 0.999).astype(
        np.int64
    )


def _shaped(
    given: Spread, key: str, parse: Callable[..., float]
) -> Callable[[np.random.Generator, int], NDArray[np.float64]]:
    if given.percentiles is not None:
        if given != Spread(percentiles=given.percentiles, min=given.min, max=given.max):
            raise InputError(f"{key}: percentiles describe all of it. Leave out mean, sd, shape, values and weights.")
        return _between_percentiles(given.percentiles, key, parse)
    if given.values and given.mean is None and given.sd is None:
        values = np.array([parse(value, zero_ok=False) for value in given.values], np.float64)
        weights = np.array(given.weights or [1.0] * len(values))
        if len(weights) != len(values) or not weights.any():
            raise InputError(f"{key}: weights needs one number for each of the values, and not only zeros.")
        return lambda rng, size: rng.choice(values, size, p=weights / weights.sum())
    if given.mean is None or given.values or given.weights or (given.sd is None) != (given.shape == "exponential"):
        raise InputError(f'{key}: give mean and sd, or mean and shape = "exponential", or values, or percentiles.')
    mean, sd = parse(given.mean, zero_ok=False), parse(given.sd or 0, zero_ok=True)
    if given.shape == "exponential":
        return lambda rng, size: rng.exponential(mean, size)
    if given.shape == "normal" or not mean or not sd:
        return lambda rng, size: rng.normal(mean, sd, size)
    variance = 2 * math.log(math.hypot(1, sd / mean))
    return lambda rng, size: rng.lognormal(math.log(mean) - variance / 2, math.sqrt(variance), size)


def _between_percentiles(
    given: dict[str, Amount], key: str, parse: Callable[..., float]
) -> Callable[[np.random.Generator, int], NDArray[np.float64]]:
    try:
        points = sorted((float(percentile), parse(value, zero_ok=False)) for percentile, value in given.items())
    except ValueError:
        points = []
    ranks, values = np.array(points).reshape(-1, 2).T
    if not (
        len(points) > 1 and ranks[0] == 0 and ranks[-1] == 100 and all(np.diff(ranks) > 0) and all(np.diff(values) >= 0)
    ):
        raise InputError(f"{key}: percentiles must rise from 0 to 100, like {{ 0 = 10, 50 = 200, 100 = 900 }}.")
    # One draw from each equal slice of the range, so that even a few hundred draws have these percentiles.
    return lambda rng, size: at_percentiles(
        100 * (rng.permutation(size) + rng.random(size)) / max(size, 1), ranks, values
    )


def at_percentiles(wanted: ArrayLike, ranks: ArrayLike, values: ArrayLike) -> NDArray[np.float64]:
    """Between two known percentiles, values rise by a steady factor, as lengths and pauses tend to."""
    known = np.asarray(values, np.float64)
    # Zero has no logarithm, so all values are first lifted by a hundredth of the least other one.
    lift = known[known > 0].min(initial=math.inf) / 100 if known.any() else 1
    values_at: NDArray[np.float64] = np.exp(np.interp(np.asarray(wanted), np.asarray(ranks), np.log(known + lift)))
    return values_at - lift
