"""The engine that is installed, and the memory that it has to run models in."""

from collections.abc import Sequence
from dataclasses import dataclass

from llamaserve.core.events import Notice
from llamaserve.core.machine.engine import gpu_backends
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.memory_profile import Device
from llamaserve.registry.planning.hardware import Ram, measure_ram
from llamaserve.registry.probe import describe_build, find_devices, unused_gpu


@dataclass(frozen=True)
class Machine:
    engine_version: str
    backends: Sequence[str]  # for GPUs, such as "cuda"
    devices: Sequence[Device]
    ram: Ram
    unused_gpu: Notice | None


def look_at_machine() -> Machine:
    """Blocks, since a child process asks the engine."""
    build, backends, devices = describe_build(), gpu_backends(), find_devices()
    return Machine(build.version, backends, devices, measure_ram(), unused_gpu(find_gpus(), devices, backends))
