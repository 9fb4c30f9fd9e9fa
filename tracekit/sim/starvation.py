"""Notices when the simulated server's steps run late, because its own process gets too little CPU."""

from tracekit.common.terminal import notice
from tracekit.common.units import SECOND

_WINDOW_NS = 5 * SECOND  # of time spent in steps: long enough that one hiccup is no news
_STARVED_SHARE = 0.05  # a slowdown that would show in a comparison of two runs


class Starvation:
    def __init__(self) -> None:
        self.step_ns = self.lost_ns = 0
        self._window_step_ns = self._window_lost_ns = 0
        self._is_starved = False

    def add(self, step_ns: int, lost_ns: int) -> None:
        """A step that should take so long began `lost_ns` late. Says so each time that starvation sets in."""
        self.step_ns += step_ns
        self.lost_ns += lost_ns
        self._window_step_ns += step_ns
        self._window_lost_ns += lost_ns
        spent_ns = self._window_step_ns + self._window_lost_ns
        if spent_ns < _WINDOW_NS:
            return
        share, was_starved = self._window_lost_ns / spent_ns, self._is_starved
        self._is_starved = share > _STARVED_SHARE
        self._window_step_ns = self._window_lost_ns = 0
        if self._is_starved and not was_starved:
            notice(
                f"The simulated server is starved of CPU: it lost {share:.0%} of its time, so its latencies are too"
                " long. Lower the load, or give it a core of its own."
            )
