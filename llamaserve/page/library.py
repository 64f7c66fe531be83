"""What the model library shows. It changes models through Ollama's routes, and has their access rule."""

import asyncio
from collections.abc import Iterator

from pydantic import Field

from llamaserve.api.abilities import Abilities, abilities_of
from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest, LlamaserveError
from llamaserve.core.model.info import ModelInfo
from llamaserve.page.plans import fit_by_size, fit_of, memories_of, verdict
from llamaserve.registry.repo import RepoRef
from llamaserve.service.machine import look_at_machine
from llamaserve.service.models.card import ModelCard
from llamaserve.service.models.sizes import size_on_the_hub
from llamaserve.service.overview import Overview, format_setting, settings_in_force
from llamaserve.service.service import Service

_USES = {"embedding": "makes embeddings", "rerank": "ranks texts"}


class ModelQuery(Body):
    name: str = Field(min_length=1)


class RepoQuery(Body):
    address: str = Field(max_length=2000, description="`owner/repo`, `owner/repo:QUANT`, or its page's address.")


async def machine(service: Service, _: Body) -> Result:
    """Name the engine, the free memory, and a GPU that is not used."""
    found = await asyncio.to_thread(look_at_machine)
    build = " and ".join(found.backends) or "the CPU"
    return {
        "engine": f"llama-cpp-python {found.engine_version}, built for {build}",
        "devices": [{"name": each.description, "free": each.free, "total": each.total} for each in found.devices],
        "ram": {"name": "RAM", "free": max(found.ram.free, 0), "total": found.ram.total},
        "warning": found.unused_gpu.message if found.unused_gpu else None,
    }


async def model(service: Service, query: ModelQuery) -> Result:
    """Describe a model for the chat page: whether it fits, its memory plan, and its settings with their sources."""
    card = await service.model(query.name)
    about: Json = {"is_download": not card.spec.path, "facts": [card.spec.hf] if card.spec.hf else []}
    if card.info:
        abilities = _abilities(card, await abilities_of(service, card))
        about |= {"size": card.info.file_bytes, "facts": _facts(card.info), "abilities": list(abilities)}
    try:
        overview = await service.overviews.of(card.spec)
    except LlamaserveError as error:  # a model that can't run can still be deleted
        return about | {"fit": verdict("bad", error.message)}
    if overview:
        return about | _details(overview, await service.overviews.ram())
    if card.spec.path:
        return about | {"fit": verdict("bad", f"Its file is missing: {card.spec.path}")}
    if card.spec.hf and (size := await size_on_the_hub(card.spec.hf)):
        return about | {
            "size": size,
            "fit": fit_by_size(size, await service.overviews.ram(), await service.overviews.vram()),
        }
    return about


async def repo(service: Service, query: RepoQuery) -> Result:
    """Read a Hugging Face repo's name or address, and give the model's name and what to pull."""
    try:
        source = f"hf.co/{RepoRef.parse(query.address)}"
    except ValueError as error:
        raise InvalidRequest(f"That names no repo: {error}.", "address") from None
    return {"name": (await service.library.to_pull(source)).name, "source": source}


def _facts(info: ModelInfo) -> list[str]:
    count = f"{info.parameters / 1e9:.1f}B" if info.parameters >= 1e9 else f"{info.parameters / 1e6:.3g}M"
    return [f"{count} parameters", info.quantization]


def _abilities(card: ModelCard, abilities: Abilities) -> Iterator[str]:
    if abilities.kind in _USES:
        yield _USES[abilities.kind]
        return
    optional = {"thinks": abilities.thinks, "sees pictures": card.has_vision, "fills in code": abilities.infills}
    yield from ("chats", *(name for name, has_it in optional.items() if has_it))


def _details(overview: Overview, ram: int) -> Json:
    markers = overview.format.end_markers if overview.format else ()
    return {
        "fit": fit_of(overview.plan),
        "memories": list(memories_of(overview.plan, ram)),
        "settings": [[name, format_setting(value), source] for name, value, source in settings_in_force(overview)],
        "end_markers": [[marker.text, marker.source] for marker in markers],
        "warnings": [notice.message for notice in overview.notices],
    }
