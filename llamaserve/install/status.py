"""What the installed engine is, and whether this machine could have a better one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.machine.cores import processor
from llamaserve.core.machine.engine import gpu_backends, install_command
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.memory_profile import Device
from llamaserve.install.installed import find_installed
from llamaserve.install.kernels import why_no_kernels
from llamaserve.install.prebuilt import prebuilt_for
from llamaserve.registry.probe import describe_build, find_devices, unused_gpu

_FAST_INSTRUCTIONS = {"avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD"}  # the kernel's names, and the engine's


@dataclass(frozen=True)
class EngineStatus:
    version: str | None
    backend: str | None
    origin: str
    folder: str | None
    devices: Sequence[Device] = ()
    features: Sequence[str] = ()
    rpc: bool = False
    better: str | None = None  # says why, and ends in the command
    no_kernels: str | None = None  # why our CPU kernels are not installed, ending in the command
    error: str | None = None


def engine_status() -> EngineStatus:
    status = EngineStatus(None, None, "unknown", None)
    if installed := find_installed():
        status = EngineStatus(installed.version, (*gpu_backends(), "cpu")[0], installed.origin, str(installed.folder))
    try:
        build, devices = describe_build(), find_devices()
    except ModelUnavailable as error:
        return replace(status, error=error.message)
    better = _better_gpu_engine(devices) or (None if devices else slow_build(build.features, processor().split()))
    return replace(
        status, devices=devices, features=build.features, rpc=build.has_rpc, better=better, no_kernels=why_no_kernels()
    )


def slow_build(features: Sequence[str], cpu_flags: Sequence[str]) -> str | None:
    """Returns advice to compile, if the CPU has a fast instruction set that the engine was built without."""
    lacking = [name for flag, name in _FAST_INSTRUCTIONS.items() if flag in cpu_flags and name not in features]
    if not lacking:
        return None
    return f"This CPU has {lacking[0]}, which the engine lacks. To compile one for it: {install_command('source')}"


def _better_gpu_engine(devices: Sequence[Device]) -> str | None:
    gpus, backends = find_gpus(), gpu_backends()
    if notice := unused_gpu(gpus, devices, backends):
        return notice.message
    if gpus and gpus[0].backend == "cuda" and "cuda" not in backends and prebuilt_for("cuda", gpus):
        return f"CUDA is usually faster than {backends[0]} on {gpus[0].name}. To try it: {install_command('cuda')}"
    return None
