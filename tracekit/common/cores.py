"""How much CPU this process can really have."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_SAMPLE_S = 0.2


def idle_cores() -> float:
    """The idle share of the cores that it may run on, within its container's limit. Takes a fifth of a second."""
    if not hasattr(os, "sched_getaffinity"):  # not Linux
        return max((os.cpu_count() or 1) - os.getloadavg()[0], 0)
    allowed = os.sched_getaffinity(0)
    idle_before, all_before = _ticks(allowed)
    time.sleep(_SAMPLE_S)
    idle_after, all_after = _ticks(allowed)
    # Some sandboxes count no ticks.
    idle_share = (idle_after - idle_before) / (all_after - all_before) if all_after > all_before else 1
    return min(len(allowed) * idle_share, cgroup_limit(Path("/proc/self/cgroup").read_text(), _CGROUPS))


def cgroup_limit(memberships: str, mount: Path) -> float:
    """The lowest CPU quota, in cores, of the cgroups in a /proc/PID/cgroup and of those above them."""
    limit = math.inf
    for line in memberships.splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        files = ["cpu/{}/cpu.cfs_quota_us", "cpu/{}/cpu.cfs_period_us"] if controllers else ["./{}/cpu.max"]
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or `max`
                quota, period = map(int, " ".join((mount / file.format(folder)).read_text() for file in files).split())
                limit = min(limit, quota / period) if quota > 0 else limit
    return limit


def _ticks(cores: set[int]) -> tuple[int, int]:
    """Those cores' idle ticks and all their ticks, since the machine started."""
    names, idle, total = {f"cpu{core}" for core in cores}, 0, 0
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in names:
            _user, _nice, _system, waiting, waiting_for_disk, *_ = ticks = list(map(int, counts[:8]))
            idle, total = idle + waiting + waiting_for_disk, total + sum(ticks)
    return idle, total
