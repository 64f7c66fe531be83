"""What the installed engine is, and whether this machine could have a better one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.machine.cores import processor
from llamaserve.core.machine.engine import backend_in_use, gpu_backends, install_command
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.machine.receipt import read_receipt
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.timing import Timing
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
    timings: Sequence[Timing] = ()  # of the engines that were compared on this machine


def engine_status() -> EngineStatus:
    status = EngineStatus(None, None, "unknown", None)
    if installed := find_installed():
        status = EngineStatus(installed.version, backend_in_use(), installed.origin, str(installed.folder))
        status = replace(status, timings=installed.receipt.timings if installed.receipt else ())
    try:
        build, devices = describe_build(), find_devices()
    except ModelUnavailable as error:
        return replace(status, error=error.message)
    better = _better_gpu_engine(devices) or slow_build(build.features, processor().split(), has_gpu=bool(devices))
    return replace(
        status, devices=devices, features=build.features, rpc=build.has_rpc, better=better, no_kernels=why_no_kernels()
    )


def slow_build(features: Sequence[str], cpu_flags: Sequence[str], *, has_gpu: bool = False) -> str | None:
    """Returns advice if the CPU has a fast instruction set that the engine was built without.

    A build for the processor alone would cost the GPU. So with one, only the lack of AVX2 is worth another engine.
    """
    lacking = [name for flag, name in _FAST_INSTRUCTIONS.items() if flag in cpu_flags and name not in features]
    if has_gpu and "AVX2" in lacking:
        return (
            "This CPU has AVX2, which the engine lacks, so whatever does not fit on the GPU runs slowly. "
            f"The Vulkan engine has it: {install_command('vulkan')}"
        )
    if has_gpu or not lacking:
        return None
    return f"This CPU has {lacking[0]}, which the engine lacks. To compile one for it: {install_command('source')}"


def _better_gpu_engine(devices: Sequence[Device]) -> str | None:
    gpus, backends, receipt = find_gpus(), gpu_backends(), read_receipt()
    if notice := unused_gpu(gpus, devices, backends):
        return notice.message
    if receipt and receipt.fastest not in (None, backend_in_use()):
        return f"The {receipt.fastest} engine was faster here. To use it: {install_command(receipt.fastest or '')}"
    has_fast_cuda = gpus and gpus[0].backend == "cuda" and not gpus[0].lacks_tensor_cores
    if has_fast_cuda and "cuda" not in backends and prebuilt_for("cuda", gpus):
        advice = f"CUDA is usually faster than {backend_in_use()} on {gpus[0].name}."
        return f"{advice} To try it: {install_command('cuda')}"
    return None
