"""The checks that need no model of the user's: the engine, the devices, the catalog and a worker."""

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from llamaserve.cli.checks import Finding
from llamaserve.core.errors import CatalogError, LlamaserveError, ModelUnavailable
from llamaserve.core.machine.cores import processor, usable_cores
from llamaserve.core.machine.engine import Build, gpu_backends, install_command, no_rpc
from llamaserve.core.machine.gpus import Gpu, find_gpus
from llamaserve.core.machine.ram import free_ram
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.core.units import format_size
from llamaserve.install.kernels import why_no_kernels
from llamaserve.install.on_path import how_to_get_on_path
from llamaserve.install.status import slow_build
from llamaserve.registry.catalog.other_stores import store_hints
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.probe import describe_build, find_devices, unused_gpu
from llamaserve.registry.tiny_model import write_tiny_model
from llamaserve.service.reply import fold
from llamaserve.service.service import Service
from llamaserve.settings import Settings

_TOKENS = 8
_MOST_SECONDS = 240  # longer than the limits of the steps, whose errors say more


def check_machine() -> Iterator[Finding]:
    try:
        build, devices = describe_build(), find_devices()
    except ModelUnavailable as error:
        yield Finding("fault", "engine", error.message)
        return
    yield from judge_build(build, processor().split(), has_gpu=bool(devices))
    if advice := why_no_kernels():
        yield Finding("note", "no kernels", advice)
    else:
        yield Finding("ok", "kernels", "llamaserve's own attention and matrix products are in use on the CPU")
    yield Finding("ok", "machine", f"{usable_cores()} usable cores, {format_size(free_ram())} of RAM free")
    yield from judge_gpus(devices, find_gpus(), gpu_backends())
    if advice := how_to_get_on_path():
        yield Finding("note", "not on PATH", advice)


def judge_build(build: Build, cpu_flags: Sequence[str], *, has_gpu: bool = False) -> Iterator[Finding]:
    yield Finding("ok", "engine", f"llama-cpp-python {build.version}, with {' '.join(build.features) or 'plain C'}")
    if not build.has_rpc:
        yield Finding("note", "no RPC", no_rpc())
    if advice := slow_build(build.features, cpu_flags, has_gpu=has_gpu):
        yield Finding("note", "slow build", advice)


def judge_gpus(devices: Sequence[Device], gpus: Sequence[Gpu], backends: Sequence[str]) -> Iterator[Finding]:
    for device in devices:
        memory = f"{format_size(device.free)} free of {format_size(device.total)}"
        yield Finding("ok", "GPU", f"{device.name}, {device.description}: {memory}")
    if notice := unused_gpu(gpus, devices, backends):
        yield Finding("note" if gpus[0].vendor == "Intel" else "fault", "GPU unused", notice.message)
    elif not devices:
        built = f"has {' and '.join(backends)} support" if backends else "was built without GPU support"
        yield Finding(
            "ok", "GPU", f"{'none in use' if gpus else 'none found'}, and the engine {built}; models run on the CPU"
        )


def check_catalog(settings: Settings) -> Iterator[Finding]:
    try:
        source = CatalogSource(settings.catalog, ModelStore(settings.cache_dir))
    except CatalogError as error:
        yield Finding("fault", "catalog", error.message)
        return
    yield Finding("ok", "catalog", str(source.path))
    yield from (Finding("note", "catalog value", warning.message) for warning in source.lint_warnings)
    yield from (Finding("note", "other models", hint) for hint in store_hints(source.folders))


def check_worker(settings: Settings) -> Iterator[Finding]:
    """Sends one request the whole way, to a tiny model in a real worker."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        write_tiny_model(folder / "tiny.gguf")
        (folder / "models.yaml").write_text("models: {tiny: {path: tiny.gguf}}", encoding="utf-8")
        own = {"catalog": folder / "models.yaml", "cache_dir": folder, "models": [], "disk_cache": 0}
        try:
            yield asyncio.run(asyncio.wait_for(_ask_tiny_model(settings.model_copy(update=own)), _MOST_SECONDS))
        except LlamaserveError as error:
            yield Finding("fault", "does not run", error.message)
        except TimeoutError:
            message = f"A tiny model timed out: it gave no reply in {_MOST_SECONDS} s. Try another engine: "
            yield Finding("fault", "does not run", message + install_command("cpu"))


async def _ask_tiny_model(settings: Settings) -> Finding:
    request = ChatRequest(model="tiny", messages=(Message("user", "Hello"),), max_tokens=_TOKENS, ignore_eos=True)
    async with Service(settings) as service:
        finished = (await fold(service.generate(request))).choices[0].finished
        assert finished
        place = "GPU" if (await service.models.describe("tiny")).device_bytes else "CPU"
    return Finding("ok", "worker", f"a tiny model wrote {finished.usage.completion_tokens} tokens on the {place}")
