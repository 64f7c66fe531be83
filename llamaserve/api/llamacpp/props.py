from pathlib import Path

from llamaserve.api.abilities import abilities_of
from llamaserve.api.encoding import json_response, known
from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result
from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.pictures import MEDIA_MARKER
from llamaserve.service.service import Service


class PropsQuery(Body):
    model: str = ""


class SlotsQuery(PropsQuery):
    fail_on_no_slot: bool = False


async def props(service: Service, query: PropsQuery) -> Result:
    """Describe the default model, or the one that `model` names."""
    card = await service.model(query.model or None)
    abilities, spec, info = await abilities_of(service, card), card.spec, card.info
    sampling = spec.sampling.over(info.sampling) if info else spec.sampling
    params = sampling.model_dump() | {"n_predict": spec.max_tokens or -1, "stop": spec.stop}
    bos, eos = (info.vocabulary.bos, info.vocabulary.eos) if info else (None, None)
    tools = abilities.kind == "chat"  # a template without tools gets a generic prompt
    return {
        "default_generation_settings": known({"n_ctx": card.context, "params": params}),
        "total_slots": spec.parallel,
        "model_alias": spec.name,
        "model_path": spec.name,  # apps show it as the model's name; the real path is nobody's business
        "modalities": {"vision": card.has_vision, "audio": False},
        "media_marker": MEDIA_MARKER,
        "chat_template": abilities.template,
        "chat_template_caps": {"supports_tools": tools, "supports_tool_calls": tools, "supports_system_role": True},
        "bos_token": bos.text if bos else "",
        "eos_token": eos.text if eos else "",
        "is_sleeping": card.state != "loaded",
    }


async def lora_adapters(service: Service, query: PropsQuery) -> Result:
    """List a model's adapters, with the ids that a request's `lora` takes."""
    adapters = enumerate((await service.model(query.model or None)).spec.adapters)
    return json_response([{"id": id, "path": Path(each.source).name, "scale": each.scale} for id, each in adapters])


async def slots(service: Service, query: SlotsQuery) -> Result:
    """List a model's slots, of which as many are processing as it has requests."""
    card = await service.model(query.model or None)
    count = card.spec.parallel
    if query.fail_on_no_slot and card.requests >= count:
        raise ModelUnavailable(f"All {count} slots are busy. A request would wait for one.")
    rows = [{"id": index, "n_ctx": card.context, "is_processing": index < card.requests} for index in range(count)]
    return json_response([known(row) for row in rows])
