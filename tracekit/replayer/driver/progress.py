"""How a run is going. This runs in the driver, so it costs the loop nothing."""

import statistics
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from tracekit.common.units import MS, SECOND, format_time
from tracekit.replayer.channel import WorkerCounts

_RECENT_SAMPLES = 200
_ERROR_WINDOW_NS = 30 * SECOND
_LEAST_FOR_A_RATE = 20


@dataclass(frozen=True)
class Progress:
    """The folder can be read during the run, and is at most 2 s behind while the workers have time to spare."""

    folder: Path
    elapsed_ns: int
    total: int | None
    done: int
    ok: int
    failed: int
    in_flight: int
    recent_ttft_ns: float | None  # the median
    recent_lateness_ns: float | None  # the 99th percentile
    recent_error_rate: float | None

    def __str__(self) -> str:
        parts = [
            f"{self.elapsed_ns / SECOND:.0f} s",
            f"{self.done:,}{'' if self.total is None else f'/{self.total:,}'} done",
            f"{self.in_flight:,} in flight",
            f"{self.failed:,} errors",
        ]
        if self.recent_ttft_ns is not None and self.recent_lateness_ns is not None:
            parts += [f"TTFT {format_time(self.recent_ttft_ns)}", f"lateness {self.recent_lateness_ns / MS:.2f} ms"]
        return " | ".join(parts)


class Tracker:
    def __init__(self, folder: Path, total: int | None) -> None:
        self._folder, self._total = folder, total
        self._tallies: dict[int, WorkerCounts] = {}
        self._ttft_ns: deque[int] = deque(maxlen=_RECENT_SAMPLES)
        self._lateness_ns: deque[int] = deque(maxlen=_RECENT_SAMPLES)
        self._history = deque([(0, 0, 0)])  # time, ok, failed

    def add(self, worker: int, tally: WorkerCounts) -> None:
        self._tallies[worker] = tally
        self._ttft_ns += tally.ttft_ns
        self._lateness_ns += tally.lateness_ns

    def at(self, now_ns: int) -> Progress:
        done, ok, failed, in_flight, undecoded = (
            sum(getattr(tally, name) for tally in self._tallies.values())
            for name in ("done", "ok", "failed", "in_flight", "undecoded")
        )
        history = self._history
        history.append((now_ns, ok, failed))
        while (
            len(history) > 1
            and history[1][0] < now_ns - _ERROR_WINDOW_NS
            and ok + failed - sum(history[1][1:]) >= _LEAST_FOR_A_RATE
        ):
            history.popleft()
        # Failures end sooner than successes, so what is in flight or not yet decoded counts as going well.
        new_failed, new_ended = failed - history[0][2], ok + failed - sum(history[0][1:])
        lateness = sorted(self._lateness_ns)
        return Progress(
            *(self._folder, max(now_ns, 0), self._total, done, ok, failed, in_flight),
            statistics.median(self._ttft_ns) if self._ttft_ns else None,
            lateness[len(lateness) * 99 // 100] if lateness else None,
            new_failed / (new_ended + in_flight + undecoded) if new_ended >= _LEAST_FOR_A_RATE else None,
        )
