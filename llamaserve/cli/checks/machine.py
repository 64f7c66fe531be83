"""The engine's build, and the devices that it can use."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from llamaserve.cli.checks.finding import Finding
from llamaserve.core.engine_build import Build, no_rpc, rebuild_command
from llamaserve.core.errors import WorkerDied
from llamaserve.core.machine import free_ram, usable_cores
from llamaserve.core.model.costs import Device
from llamaserve.core.units import format_size
from llamaserve.registry.child import run_in_child
from llamaserve.registry.planning import hardware
from llamaserve.registry.planning.planner import CHILD_SECONDS, find_devices

_FAST_INSTRUCTIONS = {"avx2": "AVX2", "asimddp": "DOTPROD"}  # the kernel's names, and the engine's


def check_machine() -> Iterator[Finding]:
    try:
        build = run_in_child("llamaserve.llama.build:describe_build", timeout=CHILD_SECONDS)
    except WorkerDied as death:
        yield Finding("fault", "engine", f"{death.message}\nBuild it for this machine: {rebuild_command()}")
        return
    backends = hardware.gpu_backends()
    yield from judge_build(build, backends, _cpu_flags())
    yield Finding("ok", "machine", f"{usable_cores()} usable cores, {format_size(free_ram())} of RAM free")
    yield from judge_gpus(find_devices(), hardware.gpu_vendor(), backends)


def judge_build(build: Build, backends: Sequence[str], cpu_flags: Sequence[str]) -> Iterator[Finding]:
    yield Finding("ok", "engine", f"llama-cpp-python {build.version}, with {' '.join(build.features) or 'plain C'}")
    if not build.has_rpc:
        yield Finding("note", "no RPC", no_rpc())
    for flag, feature in _FAST_INSTRUCTIONS.items():
        if flag in cpu_flags and feature not in build.features:
            command = rebuild_command(*map(str.upper, backends))
            yield Finding(
                "note", "slow build", f"This CPU has {feature}, which the engine lacks. Rebuild it: {command}"
            )


def judge_gpus(devices: Sequence[Device], vendor: str | None, backends: Sequence[str]) -> Iterator[Finding]:
    for device in devices:
        memory = f"{format_size(device.free)} free of {format_size(device.total)}"
        yield Finding("ok", "GPU", f"{device.name}, {device.description}: {memory}")
    if devices:
        return
    if notice := hardware.unusable_gpu(vendor, backends):
        yield Finding("fault", "GPU unused", notice.message)
    else:
        built = f"has {' and '.join(backends)} support" if backends else "was built without GPU support"
        yield Finding("ok", "GPU", f"none found, and the engine {built}; models run on the CPU")


def _cpu_flags() -> list[str]:
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text().split()
    return []
