"""Tells a process that is slow from one that has stopped, by what the system counts for it."""

from contextlib import suppress

import psutil

_LEAST_CPU_SECONDS = 0.03  # between two calls; chosen by hand. Answering a ping takes far less.


class Activity:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._processes: list[psutil.Process] = []
        self._cpu = 0.0
        self._read = 0

    def has_worked(self) -> bool:
        """Returns whether the process has computed, or read from a disk, since the last call."""
        cpu, read = 0.0, 0
        with suppress(psutil.Error, OSError):
            for process in self._process_tree():
                cpu += sum(process.cpu_times()[:2])
                memory = process.memory_info()
                read += memory.rss + getattr(memory, "pageins", 0) + getattr(memory, "num_page_faults", 0)
                read += process.io_counters().read_bytes if psutil.LINUX else 0
        has_worked = cpu - self._cpu >= _LEAST_CPU_SECONDS or read != self._read
        self._cpu, self._read = cpu, read
        return has_worked

    def is_suspended(self) -> bool:
        with suppress(psutil.Error, OSError):
            return any(process.status() == psutil.STATUS_STOPPED for process in self._process_tree())
        return False

    def resident_bytes(self) -> int:
        with suppress(psutil.Error, OSError):
            return sum(process.memory_info().rss for process in self._process_tree())
        return 0

    def _process_tree(self) -> list[psutil.Process]:
        if not self._processes:
            process = psutil.Process(self._pid)
            # On Windows, an environment's python.exe only starts the real one.
            self._processes = [process, *(process.children() if psutil.WINDOWS else ())]
        return self._processes
