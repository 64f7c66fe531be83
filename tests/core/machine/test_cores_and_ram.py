import os
import struct
import sys

import psutil
import pytest

from llamaserve.core.machine.cores import fast_cores_on_mac, fast_cores_on_windows, usable_cores
from llamaserve.core.machine.ram import free_ram

MIB = 2**20


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def eight_threads(monkeypatch):
    """Four cores of two threads each."""
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {topology.format(cpu): f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(8)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 4),
        ({"sys/devices/cpu_atom/cpus": "4-7"}, 2),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 4),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
    ],
)
def test_cores_are_physical_fast_and_within_the_quota(tmp_path, eight_threads, files, cores):
    assert usable_cores(machine(tmp_path, eight_threads | files)) == cores


def test_cores_outside_the_affinity_do_not_count(tmp_path, eight_threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    assert usable_cores(machine(tmp_path, eight_threads)) == 2


def test_a_system_without_affinity_counts_its_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "freebsd14")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert usable_cores(tmp_path) == psutil.cpu_count(logical=False)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [
        ("0::/", ".", "memory.max", "memory.current"),
        ("4:memory:/", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_a_container_limits_the_ram_and_its_page_cache_is_free(tmp_path, line, folder, limit, used):
    files = {
        "proc/self/cgroup": line,
        f"sys/fs/cgroup/{folder}/{limit}": str(100 * MIB),
        f"sys/fs/cgroup/{folder}/{used}": str(90 * MIB),
        f"sys/fs/cgroup/{folder}/memory.stat": f"anon 1\nactive_file {MIB}\ninactive_file {20 * MIB}",
    }
    assert free_ram(machine(tmp_path, files)) == 31 * MIB


def test_a_mac_s_efficiency_cores_are_left_out():
    level = "hw.perflevel{0}.physicalcpu: {1}\nhw.perflevel{0}.physicalcpu_max: {1}\nhw.perflevel{0}.name: {2}\n"
    assert fast_cores_on_mac(level.format(0, 4, "Performance") + level.format(1, 6, "Efficiency")) == 4
    assert fast_cores_on_mac(level.format(0, 6, "Super") + level.format(1, 12, "Performance")) == 18
    assert fast_cores_on_mac("hw.physicalcpu: 4") == 0


def test_windows_ranks_its_cores_and_only_the_best_count():
    threads = [(core, 1) for core in range(6) for _ in range(2)] + [(core, 0) for core in range(6, 14)]
    sets = [struct.pack("<IIIHBBBBB13x", 32, 0, 0, 0, at, core, 0, 0, rank) for at, (core, rank) in enumerate(threads)]
    assert fast_cores_on_windows(b"".join(sets)) == 6
    assert fast_cores_on_windows(b"") == 0
