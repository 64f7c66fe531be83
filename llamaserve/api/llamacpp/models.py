"""llama-server's routes that describe a model, and those with which its router manages one."""

from pathlib import Path

from pydantic import Field

from llamaserve.api.encoding import json_response, warnings_field, without_nulls
from llamaserve.api.fields.body import DeleteBody, ModelField, NamedModel
from llamaserve.api.http.errors import NotOffered
from llamaserve.api.http.route import Result
from llamaserve.core.errors import LlamaserveError, ModelUnavailable, UnknownModel
from llamaserve.core.pictures import MEDIA_MARKER
from llamaserve.service.service import Service

_SUCCESS = {"success": True}


class SlotsQuery(ModelField):
    fail_on_no_slot: bool = False


class UnloadBody(NamedModel):
    def forbid_unloading(self, refusal: LlamaserveError) -> None:
        raise refusal


class DeleteQuery(DeleteBody):
    sidecar: str = Field("", description="Refused, since a model's files are deleted together.")


async def props(service: Service, query: ModelField) -> Result:
    """Describe the default model, or the one that `model` names."""
    card = await service.models.describe(query.model or None)
    spec, info = card.spec, card.info
    sampling = spec.sampling.over(info.sampling) if info else spec.sampling
    params = sampling.model_dump() | {"n_predict": spec.max_tokens or -1, "stop": spec.stop}
    bos = info.vocabulary.bos if info else None
    eos = info.vocabulary.eos if info else None
    tools = card.chats  # a template without tools gets a generic prompt
    return {
        "default_generation_settings": without_nulls({"n_ctx": card.context, "params": params}),
        "total_slots": spec.parallel,
        "model_alias": spec.name,
        "model_path": spec.name,  # apps show it as the model's name; the real path is kept from clients
        "modalities": {"vision": card.has_vision, "audio": False},
        "media_marker": MEDIA_MARKER,
        "chat_template": card.template,
        "chat_template_caps": {"supports_tools": tools, "supports_tool_calls": tools, "supports_system_role": True},
        "bos_token": bos.text if bos else "",
        "eos_token": eos.text if eos else "",
        "is_sleeping": card.state != "loaded",
    }


async def lora_adapters(service: Service, query: ModelField) -> Result:
    """List a model's adapters, with the ids that a request's `lora` takes."""
    adapters = enumerate((await service.models.find(query.model or None)).adapters)
    return json_response([{"id": id, "path": Path(each.source).name, "scale": each.scale} for id, each in adapters])


async def slots(service: Service, query: SlotsQuery) -> Result:
    """List a model's slots, of which as many are processing as it has requests."""
    card = await service.models.describe(query.model or None)
    count = card.spec.parallel
    if query.fail_on_no_slot and card.requests >= count:
        raise ModelUnavailable(f"All {count} slots are busy. A request would wait for one.")
    rows = [{"id": index, "n_ctx": card.context, "is_processing": index < card.requests} for index in range(count)]
    return json_response([without_nulls(row) for row in rows])


async def load(service: Service, body: NamedModel) -> Result:
    """Load a model, and answer when it is ready."""
    return _SUCCESS | warnings_field(await service.load(body.model, body.notices()))


async def unload(service: Service, body: UnloadBody) -> Result:
    """Unload a model once its running replies have ended."""
    await service.models.unload(body.model)
    return _SUCCESS


async def download(service: Service, body: NamedModel) -> Result:
    """Download a model of the catalog, or `owner/repo:QUANT`, and answer when it is on disk. Leaving stops it."""
    name = body.model
    try:
        await service.models.find_to_pull(name)
    except UnknownModel:
        if "/" not in name:
            raise
        name = f"hf.co/{name}"
    await service.models.download(name)
    return _SUCCESS | warnings_field(body.notices())


async def delete(service: Service, query: DeleteQuery) -> Result:
    """Delete what the server downloaded for a model."""
    if query.sidecar:
        raise NotOffered("A model's files are deleted together here. Leave out `sidecar` to delete them all.")
    await service.models.delete(query.model, force=query.force)
    return _SUCCESS
