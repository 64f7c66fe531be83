"""Times two engines on this machine where it is in doubt which is faster, and writes the figures in the receipt."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.machine.receipt import CPU, Receipt, write_receipt
from llamaserve.core.model.timing import Timing
from llamaserve.install.attempts import Attempts
from llamaserve.install.installed import installing, switch_to
from llamaserve.install.kernels import set_up_kernels
from llamaserve.install.prebuilt import Prebuilt
from llamaserve.install.trials import time_engine, timing_model
from llamaserve.registry.probe import find_devices


def time_against_cpu(folder: Path, receipt: Receipt, backend: str, say: Callable[[str], None]) -> Receipt:
    """Times the engine in use on its GPU and on the CPU, and returns its new receipt."""
    if not _sees_a_gpu():
        return receipt
    set_up_kernels(say)  # the CPU is timed as it would run
    say("Some GPUs are slower than the CPU, so both are timed, once ...")
    with installing(), timing_model(folder.parent) as model:
        timings = [time_engine(folder, each, model) for each in (backend, CPU)]
        timed = _with_timings(receipt, timings, say)
        write_receipt(folder, timed)
    return timed


def time_against_vulkan(cuda_folder: Path, receipt: Receipt, attempts: Attempts, say: Callable[[str], None]) -> None:
    """Fetches the Vulkan engine, times it against the CUDA engine in use, and keeps the faster."""
    say("Vulkan is often faster than CUDA on this card, so both are timed, once ...")
    vulkan = Prebuilt("vulkan", "vulkan")
    with installing():
        folder = attempts.fetch_and_prove(vulkan, ())
        if vulkan.name in attempts.postponed:
            return  # with no timings in the receipt, the next set-up comes here again
        with timing_model(cuda_folder.parent) as model:
            own = time_engine(cuda_folder, "cuda", model)
            rival = time_engine(folder, "vulkan", model) if folder else Timing("vulkan", error="It does not work here.")
        timed = _with_timings(receipt, [own, rival], say)
        if folder and timed.fastest == "vulkan":
            switch_to(folder, timed)
            say(f"Installed {vulkan}.")
        else:
            write_receipt(cuda_folder, timed)


def _sees_a_gpu() -> bool:
    with suppress(ModelUnavailable):
        return bool(find_devices())
    return False


def _with_timings(receipt: Receipt, timings: list[Timing], say: Callable[[str], None]) -> Receipt:
    timed = receipt.model_copy(update={"timings": timings})
    for timing in timings:
        say(f"  {timing}{' (faster)' if timing.name == timed.fastest else ''}")
    return timed
