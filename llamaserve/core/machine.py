"""The cores and the RAM that this process may really use, inside a container too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores: a second thread on a core, or more threads than the quota, only slows the others."""
    return max(1, math.floor(min([_allowed_cores(root), *_cpu_quotas(root)])))


def free_ram(root: Path = ROOT) -> int:
    return max(0, min([psutil.virtual_memory().available, *_memory_left(root)]))


def _allowed_cores(root: Path) -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if not hasattr(os, "sched_getaffinity"):
        return cores
    allowed = os.sched_getaffinity(0)
    # Intel's efficiency cores would hold the others back at every barrier.
    fast = allowed - _cpu_list(_read(root / "sys/devices/cpu_atom/cpus")) or allowed
    siblings = {_read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in fast}
    return len(siblings) if all(siblings) else min(cores, len(fast))


def _cpu_list(text: str) -> set[int]:
    spans = [span.split("-") for span in text.split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _groups(root, "cpu"):
        text = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        with suppress(ValueError):  # no limit is written "max", or not at all
            quota, period = map(int, text.split())
            if quota > 0:
                yield quota / period


def _memory_left(root: Path) -> Iterator[int]:
    for group in _groups(root, "memory"):
        with suppress(ValueError):
            limit = int(_read(group / "memory.max") or _read(group / "memory.limit_in_bytes"))
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            cached = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
            yield limit - used + cached


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 2 or version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
