"""The routes that describe the machine and its models for the page's model library.

The library changes models through Ollama's routes, so these have the same access rule.
"""

import asyncio
from collections.abc import Iterator

from pydantic import Field

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest, LlamaserveError
from llamaserve.core.machine.engine import gpu_backends
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.plan import Plan
from llamaserve.registry.planning.hardware import measure_ram, ram_for_a_model
from llamaserve.registry.probe import describe_build, find_devices, unused_gpu
from llamaserve.registry.repo import RepoRef
from llamaserve.registry.search_words import explain_ollama_name
from llamaserve.service.models.models import Models
from llamaserve.service.overview import Overview, format_parameter_count, format_setting, memory_uses, settings_in_force
from llamaserve.service.previews import Fit, caveats, expected_fit, fit_of, rounded_speed
from llamaserve.service.service import Service

_ABILITIES = {  # by capability
    "completion": "chats",
    "embedding": "makes embeddings",
    "rerank": "ranks texts",
    "thinking": "thinks",
    "vision": "sees pictures",
    "insert": "fills in code",
}


class ModelQuery(Body):
    name: str = Field(min_length=1)


class RepoQuery(Body):
    address: str = Field(max_length=2000, description="`owner/repo`, `owner/repo:QUANT`, or its page's address.")


class SearchQuery(Body):
    words: str = Field("", description="Words of a model's name. Without any, the answer has our picks.")


async def machine(service: Service, _: Body) -> Result:
    """Name the engine, the free memory, and a GPU that is not used."""
    return await service.models.children.run("describe", _describe_machine)


async def model(service: Service, query: ModelQuery) -> Result:
    """Describe a model for the chat page: whether it fits, its memory plan, and its settings with their sources."""
    models = service.models
    card = await models.describe(query.name)
    about: Json = {"is_download": not card.spec.path, "facts": [card.spec.hf] if card.spec.hf else []}
    if card.spec.description:
        about["description"] = card.spec.description
    if card.info:
        facts = [f"{format_parameter_count(card.info.parameters)} parameters", card.info.quantization]
        abilities = [words for name, words in _ABILITIES.items() if name in card.capabilities]
        about |= {"size": card.info.file_bytes, "facts": facts, "abilities": abilities}
    try:
        overview = await models.overview(card.spec)
    except LlamaserveError as error:  # a model that can't run can still be deleted
        return about | _cannot_run(error.message)
    if overview:
        return about | _details(overview, await _usable_ram(models))
    if not card.spec.hf:
        return about | _cannot_run(f"Its file is missing: {card.spec.path}")
    preview = await models.undownloaded.preview(card.spec)
    if isinstance(preview, LlamaserveError):
        return about | {"notes": [preview.message]}
    fit, speed = expected_fit(preview), rounded_speed(preview)
    return about | {"size": preview.download_bytes, "fit": fit._asdict(), "speed": speed, "notes": caveats(preview)}


async def search(service: Service, query: SearchQuery) -> Result:
    """Give our picks for this machine, or the Hub's GGUF repos that match, as `llamaserve search --json` does."""
    return await service.models.undownloaded.search(query.words)


async def unfinished(service: Service, _: Body) -> Result:
    """List the downloads that have begun and not ended, with the bytes that each has left on disk."""
    begun = await service.models.undownloaded.unfinished()
    return {"data": [{"name": spec.name, "source": f"hf.co/{spec.hf}", "size": size} for spec, size in begun]}


async def repo(service: Service, query: RepoQuery) -> Result:
    """Read a Hugging Face repo's name or address, and give the model's name and what to pull."""
    if hint := explain_ollama_name(query.address):
        raise InvalidRequest(f"That names no repo.{hint}", "address")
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


def _details(overview: Overview, ram: int) -> Json:
    markers = overview.format.end_markers if overview.format else ()
    return {
        "fit": fit_of(overview.plan)._asdict(),
        "memories": list(memory_bars(overview.plan, ram)),
        "settings": [[name, format_setting(value), source] for name, value, source in settings_in_force(overview)],
        "end_markers": [[marker.text, marker.source] for marker in markers],
        "warnings": [notice.message for notice in overview.notices],
    }


def _cannot_run(why: str) -> Json:
    return {"fit": Fit("bad", "no", why)._asdict()}


def memory_bars(plan: Plan, ram: int) -> Iterator[Json]:
    """Yields a bar for each device and one for the RAM, of which the model may use `ram` bytes."""
    for use in memory_uses(plan):
        parts = {"context" if label == "KV" else label: size for label, size in use.parts.items()}
        parts["projector"] = use.projector_bytes
        yield {"name": use.name, "holds": use.holds, "room": ram if use.budget is None else use.budget, "parts": parts}
