"""Times and factors as people write them."""

import math
import re

from tracekit.common.errors import InputError
from tracekit.common.limits import MAX_TIME_NS

US, MS, SECOND = 10**3, 10**6, 10**9
NS_PER_UNIT = {"ns": 1, "us": US, "ms": MS, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": 86_400 * SECOND}

Time = str | float
"""`250ms`, `90s`, `10m`, `1h`, `1h30m`, or a number of seconds."""
Factor = str | float
"""`2x`, `2`, `0.5x` or `50%`."""

_PART = r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)\s*(ns|us|ms|s|m|h|d|$)\s*"


def parse_time(value: Time, option: str, *, zero_ok: bool = False) -> int:
    """Nanoseconds. `option` names the value in the error."""
    text = str(value).strip().lower().replace("min", "m")
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise InputError(f"{option}: {value!r} is not a time. Write it like 250ms, 90s, 10m or 1h.")
    ns = sum(float(number) * NS_PER_UNIT[unit or "s"] for number, unit in re.findall(_PART, text))
    if ns > MAX_TIME_NS or (ns < 1 and not zero_ok):
        raise InputError(f"{option}: {value!r} is out of range. Give a time above 0 and under 10 years.")
    return round(ns)


def parse_factor(value: Factor, option: str) -> float:
    text = str(value).strip().lower()
    try:
        factor = float(text[:-1]) / 100 if text.endswith("%") else float(text.removesuffix("x"))
    except ValueError:
        factor = math.nan
    if not 1e-6 <= factor <= 1e9:
        raise InputError(f"{option}: {value!r} is not a factor between 0.000001 and 1e9. Write it like 2x or 0.5x.")
    return factor


def format_time(ns: float) -> str:
    """Three or four digits in a unit that suits the size."""
    for unit, least in (("d", 3), ("h", 2), ("m", 2), ("s", 1)):
        if abs(ns) >= least * NS_PER_UNIT[unit]:
            return f"{ns / NS_PER_UNIT[unit]:.3g} {'min' if unit == 'm' else unit}"
    if 0 < abs(ns) < 1000:
        return f"{ns:.3g} ns"
    return f"{ns / MS:.3g} ms" if abs(ns) < 999 * MS else f"{ns / MS:.0f} ms"
