"""The RAM that this process may really use, inside a container too."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from llamaserve.core.machine.facts import ROOT, control_groups, read


def free_ram(root: Path = ROOT) -> int:
    return max(0, min([psutil.virtual_memory().available, *_memory_left(root)]))


def has_huge_pages(root: Path = ROOT) -> bool:
    """Returns whether Linux backs a program's memory with huge pages when it asks for them, as a worker does."""
    setting = read(root / "sys/kernel/mm/transparent_hugepage/enabled")
    return "[always]" in setting or "[madvise]" in setting


def _memory_left(root: Path) -> Iterator[int]:
    """Yields what each control group with a limit has left. Cached files count as free."""
    for group in control_groups(root, "memory"):
        with suppress(ValueError):
            limit = int(read(group / "memory.max") or read(group / "memory.limit_in_bytes"))
            used = int(read(group / "memory.current") or read(group / "memory.usage_in_bytes") or 0)
            stats = dict(line.split() for line in read(group / "memory.stat").splitlines())
            cached = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))
            yield limit - used + cached
