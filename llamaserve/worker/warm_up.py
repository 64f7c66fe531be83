"""The first steps after a load: they prove that the model runs, and take the first measurements of step costs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llamaserve.core.errors import DoesNotFit, TimedOut
from llamaserve.scheduler.backend import Backend, Span
from llamaserve.scheduler.step_costs import StepCosts

# These were chosen by hand.
_SIZES = (1, 4, 2, 8, 16, 3, 32) * 2  # the most telling first
# A GPU is at its full speed only from the third step of a size. The plain steps between show what a change costs.
_GPU_SIZES = tuple(each for size in (4, 2, 8, 16, 3, 32) for each in (1, 1, 1, size, size, size))
_ENOUGH_SECONDS = 1.0  # a slow machine learns the rest from real steps
_GROWTH = 4  # from one step to the next, on the way to a full batch
_LONGEST_STEP_SECONDS = 8
_SLOW_DISK = 50e6  # bytes a second; the first step may read the weights in


def warm_up(backend: Backend, on_gpu: bool) -> StepCosts:
    """Runs and times steps of dummy tokens, and returns their costs.

    With `on_gpu` it first works up to the largest step, so that a device that allocates late fails now if at all.
    """
    size = 2
    seconds = _time_step(backend, size, n_logits=1)
    while on_gpu and size < backend.max_batch and seconds * _GROWTH < _LONGEST_STEP_SECONDS:
        size = min(size * _GROWTH, backend.max_batch)
        seconds = _time_step(backend, size, n_logits=1)
    costs, spent = StepCosts(), 0.0
    for size in _GPU_SIZES if on_gpu else _SIZES:
        if spent < _ENOUGH_SECONDS and size <= min(backend.max_batch, backend.max_logits):
            seconds = _time_step(backend, size, n_logits=size)
            costs.record(size, 0, seconds)
            spent += seconds
    if not backend.max_rollback:
        backend.decode([Span(0, 0, [0], 1)])
        costs.record_save(min(backend.save_before_drafts(0) for _ in range(2)))  # the first makes its buffer
        backend.truncate(0, 0)
    return costs


@contextmanager
def time_limit(base_seconds: float, model_bytes: int, on_time_out: Callable[[TimedOut], None]) -> Iterator[None]:
    """Calls `on_time_out` on another thread if the block takes too long. No step can be stopped, so it must exit."""
    seconds = base_seconds + model_bytes / _SLOW_DISK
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


def _time_step(backend: Backend, size: int, n_logits: int) -> float:
    seconds = backend.decode([Span(0, 0, [0] * size, n_logits)])
    if seconds is None:
        raise DoesNotFit(f"The context has no room for a step of {size} tokens. Raise `context` in the catalog.")
    backend.truncate(0, 0)
    return seconds
