"""What the pages' charts share: lines that break where nothing is known, limits, and log axes that can be read."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

from tracekit.analysis.render.page import COLORS, series

Series = dict[str, Any]

BLUE, ORANGE, GREEN, PURPLE, RED, TEAL, YELLOW, GREY = COLORS
FROM_ZERO = {"rangemode": "tozero"}
PERCENT = {"tickformat": ".0%", "hoverformat": ".1%", "range": [0, 1.03]}

_FEW_POINTS = 30  # so few that each gets a dot
_MOST_DECADES_SUBDIVIDED = 2  # with more, labels at 2 and 5 would touch on a phone


def line(name: str, x: object, y: Any, color: str, dash: str = "solid", **style: object) -> list[Series]:
    """A line that breaks at each None in `y`. No line at all if nothing is known."""
    values = pl.Series(y, dtype=pl.Float64).round_sig_figs(5)
    if not values.count():
        return []
    # A point between two breaks has no line to lie on.
    is_alone = values.is_not_null() & values.shift(1).is_null() & values.shift(-1).is_null()
    sizes = 4 if values.count() < _FEW_POINTS else is_alone.cast(pl.Int8) * 4
    drawn = {
        "line": {"color": color, "dash": dash, "width": 1.6},
        "marker": {"size": sizes, "opacity": 1, "line": {"width": 0}},
    }
    return [series(name, x, values, mode="lines+markers", **drawn, **style)]


def limit_line(name: str, x_range: Sequence[float], limit: float) -> Series:
    """A level line, such as an SLO's. It is a series, so that the axis makes room for it and the legend names it."""
    return series(
        name, list(x_range), [limit, limit], line={"color": RED, "dash": "dash", "width": 1}, hoverinfo="skip"
    )


def log_axis(values: Iterable[float | None]) -> dict[str, Any]:
    """An axis for these values. Left alone, plotly labels every digit of a short log axis, and they overprint."""
    shown = [value for value in values if value and 0 < value < math.inf]
    decades = math.log10(max(shown) / min(shown)) if shown else 0
    if decades < 1:
        return dict(FROM_ZERO)
    step = "D2" if decades <= _MOST_DECADES_SUBDIVIDED else math.ceil(decades / 6)
    return {"type": "log", "dtick": step, "tickformat": ",~r", "minorloglabels": "complete"}


def all_of(lines: Iterable[Series], axis: str = "y") -> list[float | None]:
    """Every value that the lines have on that axis."""
    return [value for one in lines for value in one[axis]]
