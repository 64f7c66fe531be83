"""The model list, with the context in every field where some app looks for it."""

from llamaserve.api.encoding import Json, timestamp, without_nulls
from llamaserve.api.fields.body import Body, ModelField
from llamaserve.api.http.route import Result
from llamaserve.service.models.card import ModelCard
from llamaserve.service.service import Service

_CHAT_PARAMETERS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "seed", "logit_bias", "logprobs"),
    *("presence_penalty", "frequency_penalty", "response_format", "structured_outputs", "tools", "tool_choice"),
)


def _entry(card: ModelCard) -> Json:
    # No field may be called `status`: Zed would take the server for llama.cpp's router.
    info = card.info
    meta = {"n_ctx": card.context}
    if info:
        meta |= {"n_ctx_train": info.trained_context, "n_vocab": info.vocabulary.size, "n_embd": info.embedding_width}
        meta |= {"n_params": info.parameters, "size": info.file_bytes}
    entry = {
        "id": card.spec.name,
        "object": "model",
        "created": int(card.modified),
        "owned_by": "llamaserve",
        "name": card.spec.name,
        "type": "model",  # these four are Anthropic's
        "display_name": card.spec.name,
        "created_at": timestamp(card.modified),
        "max_input_tokens": card.context,
        "aliases": card.spec.aliases,
        "kind": card.kind,
        "default": card.is_default,
        "state": card.state,
        "context_length": card.context,
        "max_model_len": card.context,
        "meta": without_nulls(meta),
        "architecture": {
            "input_modalities": ["text", "image"] if card.has_vision else ["text"],
            "output_modalities": ["text" if card.chats else "embeddings"],
        },
        "supported_parameters": _CHAT_PARAMETERS if card.chats else (),
        "pricing": {"prompt": "0", "completion": "0"},  # LibreChat reads the context only beside a price
    }
    return without_nulls(entry) | {"progress": card.progress}


def _lm_studio_entry(card: ModelCard) -> Json:
    loaded = card.state == "loaded"
    text_type = "llm" if card.chats else "embeddings"
    entry = {
        "id": card.spec.name,
        "object": "model",
        "type": "vlm" if card.has_vision else text_type,
        "publisher": "llamaserve",
        "arch": card.info.architecture if card.info else None,
        "compatibility_type": "gguf",
        "quantization": card.info.quantization if card.info else None,
        "state": "loaded" if loaded else "not-loaded",
        "max_context_length": card.context,
        "loaded_context_length": card.context if loaded else None,
        "capabilities": ["tool_use"] if card.chats else [],
    }
    return without_nulls(entry)


async def list_models(service: Service, _: Body) -> Result:
    """List the models, the default first. Never waits for a load."""
    cards = sorted(await service.models.describe_all(), key=lambda card: not card.is_default)
    data = [_entry(card) for card in cards]
    page = {"has_more": False, "first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return {"object": "list", "data": data, **page}


async def get_model(service: Service, path: ModelField) -> Result:
    """Describe one model."""
    return _entry(await service.models.describe(path.model))


async def list_lm_studio_models(service: Service, _: Body) -> Result:
    """List the models as LM Studio does."""
    return {"object": "list", "data": [_lm_studio_entry(card) for card in await service.models.describe_all()]}


async def get_lm_studio_model(service: Service, path: ModelField) -> Result:
    """Describe one model as LM Studio does."""
    return _lm_studio_entry(await service.models.describe(path.model))
