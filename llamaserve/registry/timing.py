"""Times a load in a child process, so that one that crashes or hangs only loses the comparison."""

from collections.abc import Mapping

from llamaserve.core.errors import ModelUnavailable, ShuttingDown
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.model.timing import Timing
from llamaserve.registry.child import run_in_child
from llamaserve.registry.exits import without_engine_fix

_MOST_SECONDS = 120  # the steps take about 15, but a driver may compile its kernels first
_SLOW_DISK = 50e6  # bytes a second


def time_load(
    name: str, options: LoadOptions, threads: int | None = None, environment: Mapping[str, str] | None = None
) -> Timing:
    """Returns the speeds of a prompt and a reply with these options. `environment` may choose another engine."""
    timeout = _MOST_SECONDS + options.files.size / _SLOW_DISK
    try:
        prompt, reply = run_in_child(
            "llamaserve.llama.speeds:measure", options, threads, timeout=timeout, environment=environment
        )
    except ShuttingDown:
        raise
    except ModelUnavailable as error:
        cause, *log_lines = without_engine_fix(error.message).splitlines()
        return Timing(name, error=" ".join([cause, *log_lines[-1:]]))
    return Timing(name, prompt, reply)
