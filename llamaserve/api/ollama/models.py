"""Ollama's routes that list and describe models."""

import hashlib

from llamaserve.api.encoding import Json, timestamp, to_json, without_nulls
from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result
from llamaserve.service.models.card import ModelCard
from llamaserve.service.overview import format_parameter_count
from llamaserve.service.service import Service

_API_VERSION = "0.13.4"  # the oldest Ollama that Codex and Copilot both accept
_NEVER = "2999-01-01T00:00:00Z"


class ShowBody(Body):
    synonyms = {"name": "model"}

    model: str = ""


async def version(service: Service, _: Body) -> Result:
    """Give the version of Ollama's API that this server speaks."""
    return {"version": _API_VERSION}


async def tags(service: Service, _: Body) -> Result:
    """List the models, downloaded or not."""
    return {"models": [_entry(card) for card in await service.models.describe_all()]}


async def ps(service: Service, _: Body) -> Result:
    """List the loaded models."""
    loaded = [card for card in await service.models.describe_all() if card.state == "loaded"]
    return {"models": [_entry(card) | _loaded_fields(card) for card in loaded]}


async def show(service: Service, body: ShowBody) -> Result:
    """Describe one model."""
    card = await service.models.describe(body.model or None)
    return {
        "modified_at": timestamp(card.modified),
        "template": card.template,
        "system": card.spec.system or "",
        "parameters": _parameters(card),
        "details": _details(card),
        "model_info": _model_info(card),
        "capabilities": _capabilities(card),
    }


def _parameters(card: ModelCard) -> str:
    """Returns the model's settings as a Modelfile has them, with a name and a value on each line."""
    spec = card.spec
    settings = without_nulls({"num_ctx": card.context, "num_predict": spec.max_tokens, "seed": spec.seed})
    settings |= spec.sampling.model_dump(exclude_unset=True)
    lines = [*settings.items(), *(("stop", text) for text in spec.stop)]
    return "\n".join(f"{name} {to_json(value)}" for name, value in lines)


def _entry(card: ModelCard) -> Json:
    name = card.spec.name
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(card.modified),
        "size": card.info.file_bytes if card.info else 0,
        # Apps use the digest as a key, and hashing the file would take minutes.
        "digest": hashlib.sha256(ascii((name, card.modified)).encode()).hexdigest(),
        "details": _details(card),
    }


def _loaded_fields(card: ModelCard) -> Json:
    return {
        "size": card.device_bytes + card.host_bytes,
        "size_vram": card.device_bytes,
        "context_length": card.context,
        "expires_at": timestamp(card.unloads_at) if card.unloads_at else _NEVER,
        "requests": card.requests,
    }


def _family(card: ModelCard) -> str:
    return card.info.architecture if card.info else "unknown"


def _details(card: ModelCard) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": _family(card),
        "families": [_family(card)],
        "parameter_size": format_parameter_count(card.info.parameters) if card.info and card.info.parameters else "",
        "quantization_level": card.info.quantization if card.info else "",
    }


def _model_info(card: ModelCard) -> Json:
    family, info = _family(card), card.info
    fields = {
        "general.architecture": family,
        "general.basename": card.spec.name,
        "general.parameter_count": info.parameters if info else None,
        f"{family}.context_length": card.context,  # the one in use: apps size their history by it
        f"{family}.embedding_length": info.embedding_width if info else None,
    }
    return without_nulls(fields)


def _capabilities(card: ModelCard) -> list[str]:
    always = ["completion", "tools"] if card.kind is None or card.kind == "chat" else [card.kind]
    optional = {"thinking": card.thinks, "insert": card.infills, "vision": card.has_vision}
    return always + [name for name, has_it in optional.items() if has_it]
