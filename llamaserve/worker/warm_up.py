"""The first steps after a load: they prove that the model runs, and sketch what its steps cost."""

from llamaserve.core.errors import DoesNotFit
from llamaserve.engine.backend import Backend, Span
from llamaserve.engine.costs import StepCosts

_SIZES = (1, 4, 2, 8, 16, 3, 32) * 2
_ENOUGH_SECONDS = 1.0  # a slow machine learns the rest from real steps


def warm_up(backend: Backend, full_batch: bool) -> StepCosts:
    """`full_batch` is for devices that allocate late, so that they run out of memory now if at all."""
    _time_step(backend, backend.max_batch if full_batch else 2, rows=1)
    costs, spent = StepCosts(), 0.0
    for size in _SIZES:
        if spent < _ENOUGH_SECONDS and size <= min(backend.max_batch, backend.max_rows):
            seconds = _time_step(backend, size, rows=size)
            costs.record(size, 0, seconds)
            spent += seconds
    return costs


def _time_step(backend: Backend, size: int, rows: int) -> float:
    seconds = backend.decode([Span(0, 0, [0] * size, rows)])
    if seconds is None:
        raise DoesNotFit(f"The context has no room for a step of {size} tokens. Raise `context` in the catalog.")
    backend.truncate(0, 0)
    return seconds
