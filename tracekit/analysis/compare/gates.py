"""The conditions of --fail-if."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tracekit.analysis.compare.changes import Change
from tracekit.analysis.metric_table import METRICS, Latency, find_figure
from tracekit.common.errors import InputError
from tracekit.common.units import MS, parse_time

_CONDITION = re.compile(r"([a-z0-9_.]+)([<>])([+-]?)(\d+\.?\d*|\.\d+)(%|[a-z]+)")


@dataclass(frozen=True)
class Gate:
    text: str
    figure: str
    above: bool
    limit: float  # in the terms of Change.change, or in ms
    in_ms: bool

    def is_tripped(self, change: Change) -> bool | None:
        """None if the change is not known."""
        if change.change is None or change.value is None or change.baseline is None:
            return None
        seen = round(change.value - change.baseline if self.in_ms else change.change, 9)
        return seen > self.limit if self.above else seen < self.limit


def parse_gates(texts: str | Iterable[str] | None) -> list[Gate]:
    return [_parse(text) for text in ([texts] if isinstance(texts, str) else texts or ())]


def _parse(written: str) -> Gate:
    text = "".join(written.lower().split())
    if found := _CONDITION.fullmatch(text):
        figure, side, sign, size, unit = found.groups()
        in_ms = unit != "%"
        metric, statistic = find_figure(figure) or (None, None)
        is_latency = isinstance(metric, Latency)
        is_figure = statistic not in (None, "max") if is_latency else metric is not None
        # Without its sign, a time would read as a bound on the figure itself.
        if is_figure and (not in_ms or (is_latency and sign)):
            limit = parse_time(size + unit, f"--fail-if {text}", zero_ok=True) / MS if in_ms else float(size) / 100
            return Gate(text, figure, side == ">", -limit if sign == "-" else limit, in_ms)
    others = [name for name, metric in METRICS.items() if metric.judged and not isinstance(metric, Latency)]
    raise InputError(
        f"--fail-if: {written!r} is not a change in a figure. Write it in quotes, like 'ttft_p99>+10%' or "
        f"'e2e_mean>+50ms'.\nThe other figures are {', '.join(others)}, in %."
    )
