"""Times the CPU's memory and arithmetic. This runs in a child, whose BLAS library has one thread.

Other programs must not make a machine look slow, so what can be timed on one core is timed by processor time.
"""

import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llamaserve.core.machine.cores import usable_cores
from llamaserve.registry.preview.speed import Throughput

# These were chosen by hand.
_BYTES = 2**28  # more than a processor's caches hold
_MATRIX_SIDE = 768
_TRIES = 8
_LEAST_SECONDS = 0.1  # Windows counts processor time in steps of 16 ms
_MOST_CORE_OPERATIONS = 200e9  # more comes from a matrix unit that the cores share, as on Apple's chips


def time_cpu() -> Throughput:
    """Returns how fast all cores read memory and multiply matrices. It takes about half a second."""
    cores, data = usable_cores(), np.ones(_BYTES // 4, np.int32)
    parts = np.array_split(data, cores)
    with ThreadPoolExecutor(cores) as pool:
        together = min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=_TRIES))
    alone = _processor_seconds(data.max)
    matrix = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    operations = 2 * _MATRIX_SIDE**3 / _processor_seconds(lambda: matrix @ matrix)
    return Throughput(_BYTES / min(together, alone), cores * min(operations, _MOST_CORE_OPERATIONS))


def _processor_seconds(work: Callable[[], object]) -> float:
    """Returns the processor time of one call, as the mean of enough calls to measure."""
    start, calls = time.process_time(), 0
    while time.process_time() - start < _LEAST_SECONDS:
        work()
        calls += 1
    return (time.process_time() - start) / calls
