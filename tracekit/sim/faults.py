"""Faults that the simulated server commits on purpose."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping

from tracekit.common.errors import InputError

REFUSALS = ("429", "500", "503")
KINDS = (*REFUSALS, "error", "abort", "cut", "empty", "stall", "reset", "garbage")

Faults = str | Iterable[str] | Mapping[str, float]
"""`["429=0.1", "cut=5%"]` or `{"429": 0.1, "cut": 0.05}`."""


def parse_faults(faults: Faults) -> dict[str, float]:
    """The share of requests that meets each kind of fault."""
    if isinstance(faults, Mapping):
        faults = [f"{kind}={rate}" for kind, rate in faults.items()]
    rates = {}
    for fault in [faults] if isinstance(faults, str) else faults:
        kind, _, rate = (part.strip() for part in fault.partition("="))
        try:
            rates[kind] = float(rate[:-1]) / 100 if rate.endswith("%") else float(rate)
        except ValueError:
            rates[kind] = math.nan
        if kind not in KINDS or not 0 <= rates[kind] <= 1:
            raise InputError(f"--fault: {fault!r} is not KIND=RATE, like cut=0.05. The kinds: {', '.join(KINDS)}.")
    if math.fsum(rates.values()) > 1 + 1e-9:
        raise InputError("--fault: the rates add up to more than 1, and a request meets one fault at most.")
    return rates


def draw_faults(rates: Mapping[str, float], seed: int) -> Iterator[str | None]:
    """The fault of each request in turn, or None."""
    chance, weights = random.Random(seed), [*rates.values(), max(1 - sum(rates.values()), 0)]
    while True:
        yield chance.choices([*rates, None], weights)[0]
