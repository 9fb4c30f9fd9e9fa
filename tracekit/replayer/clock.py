"""The run's clock: monotonic, from the schedule's zero. Kernel stamps are on the wall clock, which can step."""

from time import monotonic_ns, time_ns

from tracekit.units import US

_SURE_SAMPLE_NS = 10 * US
_STEP_NS = 25 * US


class Clock:
    __slots__ = ("stepped_ns", "wall_zero_ns", "zero_ns")

    def __init__(self, zero_unix_ns: int | None = None) -> None:
        self.wall_zero_ns = time_ns() if zero_unix_ns is None else zero_unix_ns
        _, wall_lead_ns = min(_sample() for _ in range(20))
        self.zero_ns = self.wall_zero_ns - wall_lead_ns
        self.stepped_ns = -(1 << 62)  # when a step was last noticed

    def now(self) -> int:
        return monotonic_ns() - self.zero_ns

    def checked_now(self) -> int:
        """The time, after following any step of the wall clock."""
        now_ns = monotonic_ns() - self.zero_ns
        if abs(time_ns() - self.wall_zero_ns - now_ns) > _STEP_NS:
            doubt_ns, wall_lead_ns = min(_sample() for _ in range(3))
            if doubt_ns < _SURE_SAMPLE_NS and abs(self.zero_ns + wall_lead_ns - self.wall_zero_ns) > _STEP_NS:
                self.wall_zero_ns, self.stepped_ns = self.zero_ns + wall_lead_ns, self.now()
        return now_ns


def _sample() -> tuple[int, int]:
    """How long the sample took, and the wall clock less the monotonic one."""
    before, wall, after = monotonic_ns(), time_ns(), monotonic_ns()
    return after - before, wall - (before + after) // 2
