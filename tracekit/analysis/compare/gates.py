"""The conditions of --fail-if."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tracekit.analysis.compare.figures import LATENCY, SHARES, THROUGHPUTS, Change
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
        # Without its sign, a time would read as a bound on the figure itself.
        if (LATENCY.fullmatch(figure) and (sign or not in_ms)) or (figure in (*SHARES, *THROUGHPUTS) and not in_ms):
            limit = parse_time(size + unit, f"--fail-if {text}", zero_ok=True) / MS if in_ms else float(size) / 100
            return Gate(text, figure, side == ">", -limit if sign == "-" else limit, in_ms)
    raise InputError(
        f"--fail-if: {written!r} is not a change in a figure. Write it in quotes, like 'ttft_p99>+10%' or "
        f"'e2e_mean>+50ms'.\nThe other figures are {', '.join((*SHARES, *THROUGHPUTS))}, in %."
    )
