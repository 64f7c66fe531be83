"""Times the CPU's memory and arithmetic. This runs in a child, which gives the memory back."""

import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llamaserve.core.machine.cores import usable_cores
from llamaserve.registry.preview.speed import Throughput

_BYTES = 2**28  # more than a processor's caches hold
_MATRIX_SIDE = 768
_TRIES = 8  # the best one counts, since other programs only slow a try down


def time_cpu() -> Throughput:
    """Returns how fast all cores read memory and multiply matrices. It takes some tenths of a second."""
    parts = np.array_split(np.ones(_BYTES // 4, np.int32), usable_cores())
    with ThreadPoolExecutor(len(parts)) as pool:
        reading = min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=_TRIES))
    matrix = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    multiplying = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=_TRIES))
    return Throughput(_BYTES / reading, 2 * _MATRIX_SIDE**3 / multiplying)
