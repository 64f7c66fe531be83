"""The routes that describe the machine and its models for the page's model library.

The library changes models through Ollama's routes, so these have the same access rule.
"""

import asyncio
from collections.abc import Iterator
from functools import partial
from threading import Lock
from typing import Literal

from cachetools import TTLCache, cached
from pydantic import Field

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest, LlamaserveError, WorkerDied
from llamaserve.core.machine.engine import gpu_backends
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.plan import Plan
from llamaserve.core.units import format_size
from llamaserve.registry.child import run_in_child
from llamaserve.registry.planning.hardware import adjust_free_memory, limits_for_devices, measure_ram, ram_for_a_model
from llamaserve.registry.probe import describe_build, find_devices, unused_gpu
from llamaserve.registry.repo import RepoRef
from llamaserve.service.models.models import Models
from llamaserve.service.overview import Overview, format_parameter_count, format_setting, memory_uses, settings_in_force
from llamaserve.service.service import Service

_ABILITIES = {  # by capability
    "completion": "chats",
    "embedding": "makes embeddings",
    "rerank": "ranks texts",
    "thinking": "thinks",
    "vision": "sees pictures",
    "insert": "fills in code",
}
_SIZE_KEPT_SECONDS = 600  # also when the Hub gave no answer, so that a machine without a network is not slow each time
_HUB_SECONDS = 20
_WITH_CONTEXT = 1.25  # a model's memory over its file's size; a guess


class ModelQuery(Body):
    name: str = Field(min_length=1)


class RepoQuery(Body):
    address: str = Field(max_length=2000, description="`owner/repo`, `owner/repo:QUANT`, or its page's address.")


async def machine(service: Service, _: Body) -> Result:
    """Name the engine, the free memory, and a GPU that is not used."""
    return await service.models.children.run("describe", _describe_machine)


async def model(service: Service, query: ModelQuery) -> Result:
    """Describe a model for the chat page: whether it fits, its memory plan, and its settings with their sources."""
    models = service.models
    card = await models.describe(query.name)
    about: Json = {"is_download": not card.spec.path, "facts": [card.spec.hf] if card.spec.hf else []}
    if card.info:
        facts = [f"{format_parameter_count(card.info.parameters)} parameters", card.info.quantization]
        abilities = [words for name, words in _ABILITIES.items() if name in card.capabilities]
        about |= {"size": card.info.file_bytes, "facts": facts, "abilities": abilities}
    try:
        overview = await models.overview(card.spec)
    except LlamaserveError as error:  # a model that can't run can still be deleted
        return about | {"fit": verdict("bad", error.message)}
    if overview:
        return about | _details(overview, await _usable_ram(models))
    if not card.spec.hf:
        return about | {"fit": verdict("bad", f"Its file is missing: {card.spec.path}")}
    size = await models.children.run("hub_query", partial(_download_size, card.spec.hf))
    if size:
        about |= {"size": size, "fit": fit_by_size(size, await _usable_ram(models), await _usable_vram(models))}
    return about


async def repo(service: Service, query: RepoQuery) -> Result:
    """Read a Hugging Face repo's name or address, and give the model's name and what to pull."""
    try:
        source = f"hf.co/{RepoRef.parse(query.address)}"
    except ValueError as error:
        raise InvalidRequest(f"That names no repo: {error}.", "address") from None
    return {"name": (await service.models.find_to_pull(source)).name, "source": source}


def _describe_machine() -> Json:
    version = describe_build().version
    backends = gpu_backends()
    devices = find_devices()
    ram = measure_ram()
    warning = unused_gpu(find_gpus(), devices, backends)
    return {
        "engine": f"llama-cpp-python {version}, built for {' and '.join(backends) or 'the CPU'}",
        "devices": [{"name": each.description, "free": each.free, "total": each.total} for each in devices],
        "ram": {"name": "RAM", "free": max(ram.free, 0), "total": ram.total},
        "warning": warning.message if warning else None,
    }


async def _usable_ram(models: Models) -> int:
    """Returns the bytes of RAM that one model may use once the loaded models have been unloaded."""
    return ram_for_a_model(await asyncio.to_thread(measure_ram), unloading=models.pool.plans)


async def _usable_vram(models: Models) -> int:
    """Returns the same for the GPUs that have memory of their own."""
    devices = await models.children.run("describe", find_devices)
    gpus = [adjust_free_memory(device, (), models.pool.plans) for device in devices if not device.shares_ram]
    return sum(limits_for_devices(gpus, None, None).devices.values())


@cached(TTLCache(1024, _SIZE_KEPT_SECONDS), lock=Lock())
def _download_size(hf: str) -> int | None:
    """Asks the Hub for the bytes of a model's weights. Returns None if it does not tell."""
    try:
        size: int | None = run_in_child("llamaserve.registry.downloads.hub:download_size", hf, timeout=_HUB_SECONDS)
    except WorkerDied:
        return None
    return size


def _details(overview: Overview, ram: int) -> Json:
    markers = overview.format.end_markers if overview.format else ()
    return {
        "fit": fit_by_plan(overview.plan),
        "memories": list(memory_bars(overview.plan, ram)),
        "settings": [[name, format_setting(value), source] for name, value, source in settings_in_force(overview)],
        "end_markers": [[marker.text, marker.source] for marker in markers],
        "warnings": [notice.message for notice in overview.notices],
    }


def verdict(level: Literal["good", "tight", "bad"], text: str) -> Json:
    return {"level": level, "text": text}


def fit_by_plan(plan: Plan) -> Json:
    """Says whether and where a downloaded model fits."""
    if plan.paged:
        return verdict("bad", f"Needs {format_size(plan.paged)} more RAM than is free, so it would be very slow")
    place = "in RAM"
    if plan.options.gpu_layers:
        place = "on the GPU" if plan.options.gpu_layers >= plan.layers else "partly on the GPU"
    text = f"Fits {place}, with a context of {plan.options.context:,} tokens"
    return verdict("tight", f"{text}. Memory is short.") if plan.reduced else verdict("good", text)


def fit_by_size(size: int, ram: int, vram: int) -> Json:
    """Guesses from its file's size whether a model will fit, since there is no plan before the download."""
    needed = size * _WITH_CONTEXT
    if needed <= max(ram, vram):
        return verdict("good", f"Should fit {'on the GPU' if needed <= vram else 'in RAM'}")
    free = format_size(ram + vram)
    if size <= ram + vram:
        return verdict("tight", f"May just fit in the {free} of memory that is free")
    return verdict("bad", f"Larger than the {free} of memory that is free")


def memory_bars(plan: Plan, ram: int) -> Iterator[Json]:
    """Yields a bar for each device and one for the RAM, of which the model may use `ram` bytes."""
    for use in memory_uses(plan):
        parts = {"context" if label == "KV" else label: size for label, size in use.parts.items()}
        parts["projector"] = use.projector_bytes
        yield {"name": use.name, "holds": use.holds, "room": ram if use.budget is None else use.budget, "parts": parts}
