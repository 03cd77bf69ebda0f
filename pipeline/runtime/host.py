"""The cores and main memory that this process may use.

A container, a pod or a Slurm job sees the whole machine's, and is killed for passing its own limit.
"""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups 2 and 1: the limit's file, the use's file, and the prefix in memory.stat.
_MEMORY = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, as any of them may hold the limit."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = CGROUPS / (controller if controllers else ""), Path(name.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and what counts toward it. The kernel drops cached files before it kills."""
    for group in _groups("memory"):
        for limit_file, use_file, prefix in _MEMORY:
            if (limit := _read(group / limit_file).strip()).isdigit():
                stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                cached = sum(int(stat.get(f"{prefix}{age}active_file", 0)) for age in ("", "in"))
                # A sandbox may show no memory.stat, and its use then can't be told from cache.
                yield int(limit), int(_read(group / use_file)) - cached if stat else 0


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    rooms = (max(0, limit - held) for limit, held in _memory_limits())
    return min([psutil.virtual_memory().available, *rooms])


def cores() -> int:
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _groups("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match " ".join(_read(group / name) for name in files).split():
            case quota, period if quota.isdigit():
                counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def cpu_name() -> str:
    model = re.search(r"^model name\s*: (.+)$", _read(Path("/proc/cpuinfo")), re.M)
    return model[1].strip() if model else platform.processor() or platform.machine()
