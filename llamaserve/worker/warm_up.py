"""The first steps after a load: they prove that the model runs, and sketch what its steps cost."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llamaserve.core.errors import DoesNotFit, TimedOut
from llamaserve.scheduler.backend import Backend, Span
from llamaserve.scheduler.step_costs import StepCosts

_SIZES = (1, 4, 2, 8, 16, 3, 32) * 2
_ENOUGH_SECONDS = 1.0  # a slow machine learns the rest from real steps
_GROWTH = 4
_LONGEST_STEP_SECONDS = 8
_MOST_SECONDS = 120  # a driver may compile its kernels in the first step
_SLOW_DISK = 50e6  # bytes a second; the first step may read the weights in


def warm_up(backend: Backend, full_batch: bool) -> StepCosts:
    """`full_batch` is for devices that allocate late, so that they run out of memory now if at all."""
    seconds, size = _time_step(backend, 2, rows=1), 2
    while full_batch and size < backend.max_batch and seconds * _GROWTH < _LONGEST_STEP_SECONDS:
        size = min(size * _GROWTH, backend.max_batch)
        seconds = _time_step(backend, size, rows=1)
    costs, spent = StepCosts(), 0.0
    for size in _SIZES:
        if spent < _ENOUGH_SECONDS and size <= min(backend.max_batch, backend.max_rows):
            seconds = _time_step(backend, size, rows=size)
            costs.record(size, 0, seconds)
            spent += seconds
    if not backend.max_rollback:
        backend.decode([Span(0, 0, [0], 1)])
        costs.record_save(min(backend.save_before_drafts(0) for _ in range(2)))  # the first makes its buffer
        backend.truncate(0, 0)
    return costs


@contextmanager
def time_limit(model_bytes: int, on_time_out: Callable[[TimedOut], None]) -> Iterator[None]:
    """A step can't be interrupted, so `on_time_out` is called on another thread, and must end the process."""
    seconds = _MOST_SECONDS + model_bytes / _SLOW_DISK
    error = TimedOut(
        f"The model loaded, but its first steps timed out after {seconds:.0f} s. If it is on a GPU, update the driver "
        "or write `gpu_layers: 0`. Otherwise, close other programs or use a smaller model."
    )
    timer = threading.Timer(seconds, on_time_out, [error])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _time_step(backend: Backend, size: int, rows: int) -> float:
    seconds = backend.decode([Span(0, 0, [0] * size, rows)])
    if seconds is None:
        raise DoesNotFit(f"The context has no room for a step of {size} tokens. Raise `context` in the catalog.")
    backend.truncate(0, 0)
    return seconds
