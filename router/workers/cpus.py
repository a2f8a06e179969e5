"""How many workers `workers: auto` means."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_AUTO = 32  # more would only wait for the main process, and each takes memory


def auto_workers(root: Path = Path("/")) -> int:
    """One for each CPU that this process may use, by its affinity and its cgroups' quotas."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cpus = len(allowed) if allowed else os.cpu_count() or 1
    return max(1, math.floor(min(cpus, MAX_AUTO, *_quotas(root))))


def _quotas(root: Path) -> Iterator[float]:
    """Those of its cgroup and of all above it. In a container, only the top folder may exist."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        is_v1 = "cpu" in controllers.split(",")
        if controllers and not is_v1:
            continue
        top, group = root / "sys/fs/cgroup" / ("cpu" if is_v1 else ""), Path(path.lstrip("/"))
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError):
                quota, period = " ".join(
                    (top / folder / name).read_text() for name in names
                ).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
