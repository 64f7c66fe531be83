"""The cores that this process may really use, inside a container too."""

import ctypes
import math
import os
import platform
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from llamaserve.core.machine.facts import ROOT, control_groups, output, read

_CPU_SET = struct.Struct("<12xHxB2xB13x")  # of Windows' SYSTEM_CPU_SET_INFORMATION: group, core, efficiency class


def usable_cores(root: Path = ROOT) -> int:
    """Counts the physical performance cores. A step waits for its slowest thread, so any other only slows it."""
    cores = _performance_cores(root) or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return max(1, math.floor(min([cores, *_cpu_quotas(root)])))


def processor() -> str:
    """Returns the CPU's name and, on Linux, its instruction sets."""
    lines = {line for line in read(ROOT / "proc/cpuinfo").splitlines() if re.match("model name|flags|Features", line)}
    return "\n".join(sorted(lines)) or output("sysctl", "-n", "machdep.cpu.brand_string") or platform.processor()


def _performance_cores(root: Path) -> int:
    """Returns the number of performance cores, or 0 where the system does not tell."""
    if sys.platform == "darwin":
        return fast_cores_on_mac(output("sysctl", "hw"))
    if sys.platform == "win32":
        # AMD's compact cores are ranked lower too, but they keep up.
        return fast_cores_on_windows(_cpu_sets()) if "Intel" in platform.processor() else 0
    return fast_cores_on_linux(root, os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def fast_cores_on_mac(sysctl: str) -> int:
    counts = dict(re.findall(r"^hw\.perflevel(\d+)\.physicalcpu: (\d+)", sysctl, re.MULTILINE))
    slow = re.findall(r"^hw\.perflevel(\d+)\.name: Efficiency", sysctl, re.MULTILINE)
    return sum(int(count) for level, count in counts.items() if level not in slow)


def fast_cores_on_windows(cpu_sets: bytes) -> int:
    ranks = {(group, core): rank for group, core, rank in _CPU_SET.iter_unpack(cpu_sets)}
    return list(ranks.values()).count(max(ranks.values(), default=0))


def fast_cores_on_linux(root: Path, allowed: set[int]) -> int:
    fast = allowed - _cpu_list(read(root / "sys/devices/cpu_atom/cpus")) or allowed
    siblings = {read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in fast}
    return len(siblings) if all(siblings) else min(psutil.cpu_count(logical=False) or len(fast), len(fast))


def _cpu_sets() -> bytes:
    buffer, length = ctypes.create_string_buffer(_CPU_SET.size * 1024), ctypes.c_ulong()
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetSystemCpuSetInformation(buffer, len(buffer), ctypes.byref(length), None, 0)
    return buffer.raw[: length.value]


def _cpu_list(text: str) -> set[int]:
    """Parses a list such as "0-3,8"."""
    spans = [span.split("-") for span in text.split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Yields the limit, in cores, of each control group that has one."""
    for group in control_groups(root, "cpu"):
        text = read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        with suppress(ValueError):  # no limit is written "max", or not at all
            quota, period = map(int, text.split())
            if quota > 0:
                yield quota / period
