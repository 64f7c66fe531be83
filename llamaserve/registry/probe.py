"""Asks the installed engine what it was built with and which devices it sees."""

from collections.abc import Sequence

from llamaserve.core.errors import EngineBroken, ModelUnavailable, TimedOut, WorkerDied
from llamaserve.core.events import Notice
from llamaserve.core.machine.engine import Build, gpu_backends, install_command
from llamaserve.core.machine.gpus import Gpu
from llamaserve.core.machine.receipt import CPU, read_receipt
from llamaserve.core.model.memory_profile import Device
from llamaserve.registry.child import run_in_child

CHILD_SECONDS = 90


def describe_build() -> Build:
    try:
        build: Build = run_in_child("llamaserve.llama.engine_check:describe_build", timeout=CHILD_SECONDS)
    except WorkerDied as death:
        if death.has_known_cause:
            raise
        raise EngineBroken(f"{death.message}\nIt dies with no model, so install another: {install_command()}") from None
    return build


def find_devices(nodes: Sequence[str] = ()) -> list[Device]:
    """Returns the nodes' devices and this machine's GPUs, with the memory that is free now."""
    if not nodes and not gpu_backends():
        return []
    try:
        return list(run_in_child("llamaserve.llama.loading.devices:list_devices", nodes, timeout=CHILD_SECONDS))
    except (EngineBroken, TimedOut):
        raise
    except WorkerDied as death:
        names = ", ".join(nodes) or "this machine's GPUs"
        raise ModelUnavailable(f"The engine could not ask {names} for their memory. {death.message}") from None


def unused_gpu(gpus: Sequence[Gpu], devices: Sequence[Device], backends: Sequence[str]) -> Notice | None:
    """Returns a notice if the machine's best GPU is not among the engine's devices, unless the CPU timed faster."""
    receipt = read_receipt()
    if not gpus or (receipt and receipt.fastest == CPU):
        return None
    # The engine takes an integrated GPU only when it sees no card, so an NVIDIA card has then been missed.
    missed_card = gpus[0].backend == "cuda" and all(device.shares_ram for device in devices)
    if devices and not missed_card:
        return None
    cause = (
        f"the engine's {' and '.join(backends)} back end can't use it. Check its driver, or try another engine"
        if backends
        else "the installed engine was built without GPU support. Install one that has it"
    )
    return Notice("gpu_unused", f"This machine's {gpus[0].name} is not used: {cause}: {install_command()}")
