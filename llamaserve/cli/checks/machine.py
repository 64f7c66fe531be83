"""The engine's build, and the devices that it can use."""

from collections.abc import Iterator, Sequence

from llamaserve.cli.checks.finding import Finding
from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.machine.cores import processor, usable_cores
from llamaserve.core.machine.engine import Build, gpu_backends, no_rpc
from llamaserve.core.machine.gpus import Gpu, find_gpus
from llamaserve.core.machine.ram import free_ram
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.units import format_size
from llamaserve.install.status import slow_build
from llamaserve.registry.probe import describe_build, find_devices, unused_gpu


def check_machine() -> Iterator[Finding]:
    try:
        build, devices = describe_build(), find_devices()
    except ModelUnavailable as error:
        yield Finding("fault", "engine", error.message)
        return
    # Compiling for the processor's sake would cost most users the GPU.
    yield from judge_build(build, () if devices else processor().split())
    yield Finding("ok", "machine", f"{usable_cores()} usable cores, {format_size(free_ram())} of RAM free")
    yield from judge_gpus(devices, find_gpus(), gpu_backends())


def judge_build(build: Build, cpu_flags: Sequence[str]) -> Iterator[Finding]:
    yield Finding("ok", "engine", f"llama-cpp-python {build.version}, with {' '.join(build.features) or 'plain C'}")
    if not build.has_rpc:
        yield Finding("note", "no RPC", no_rpc())
    if advice := slow_build(build.features, cpu_flags):
        yield Finding("note", "slow build", advice)


def judge_gpus(devices: Sequence[Device], gpus: Sequence[Gpu], backends: Sequence[str]) -> Iterator[Finding]:
    for device in devices:
        memory = f"{format_size(device.free)} free of {format_size(device.total)}"
        yield Finding("ok", "GPU", f"{device.name}, {device.description}: {memory}")
    if notice := unused_gpu(gpus, devices, backends):
        yield Finding("note" if gpus[0].vendor == "Intel" else "fault", "GPU unused", notice.message)
    elif not devices:
        built = f"has {' and '.join(backends)} support" if backends else "was built without GPU support"
        yield Finding("ok", "GPU", f"none found, and the engine {built}; models run on the CPU")
