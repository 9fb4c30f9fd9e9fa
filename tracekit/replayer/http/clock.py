"""The run's clock: monotonic, from the schedule's zero. Kernel stamps are on the wall clock, which can step."""

from time import monotonic_ns, time_ns

from tracekit.common.units import US

_STEP_NS = 25 * US


class Clock:
    __slots__ = ("stepped_ns", "wall_zero_ns", "zero_ns")

    def __init__(self, zero_ns: int | None = None) -> None:
        """`zero_ns` is on the monotonic clock."""
        self.zero_ns = monotonic_ns() if zero_ns is None else zero_ns
        self.wall_zero_ns = self.zero_ns + wall_lead_ns()
        self.stepped_ns = -(1 << 62)  # when a step was last followed

    def now(self) -> int:
        return monotonic_ns() - self.zero_ns

    def checked_now(self) -> int:
        """The time, after following any step of the wall clock."""
        now_ns = monotonic_ns() - self.zero_ns
        if abs(time_ns() - self.wall_zero_ns - now_ns) > _STEP_NS and self.has_stepped():
            self.wall_zero_ns, self.stepped_ns = self.zero_ns + wall_lead_ns(), self.now()
        return now_ns

    def has_stepped(self) -> bool:
        """Whether the wall clock has made a step that is not yet followed."""
        if abs(time_ns() - self.wall_zero_ns - self.now()) <= _STEP_NS:
            return False
        doubt_ns, lead_ns = min(_sample() for _ in range(3))
        return abs(self.zero_ns + lead_ns - self.wall_zero_ns) > _STEP_NS + doubt_ns


def wall_lead_ns() -> int:
    """The wall clock less the monotonic one."""
    return min(_sample() for _ in range(20))[1]


def _sample() -> tuple[int, int]:
    """How long the sample took, and the wall clock's lead."""
    before, wall, after = monotonic_ns(), time_ns(), monotonic_ns()
    return after - before, wall - (before + after) // 2
