import time
from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from llamaserve.api.encoding import Json, numbers_response, warnings
from llamaserve.api.fields.embedding import InputTypeName, Truncate, input_type
from llamaserve.api.fields.generation import Texts
from llamaserve.api.http.route import Result
from llamaserve.api.ollama.body import ModelBody
from llamaserve.api.ollama.writer import nanoseconds
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import EmbedRequest
from llamaserve.service.service import Service


class EmbedBody(ModelBody):
    synonyms: ClassVar[Mapping[str, str]] = {"prompt": "input"}

    input: Texts = Field([])
    dimensions: int | None = Field(None, ge=1)
    input_type: InputTypeName = None
    truncate: Truncate = None


async def _embed(service: Service, body: EmbedBody) -> Json:
    if not body.input:
        if body.unloads():
            await service.unload(body.model or None)
        elif body.keep_alive is not None:
            await service.load(body.model or None, hints=body.hints())
        return {"model": (await service.model(body.model or None)).spec.name, "embeddings": []}
    started = time.monotonic()
    request = EmbedRequest(
        model=body.model or None,
        inputs=body.input,
        dimensions=body.dimensions,
        input_type=input_type(body.input_type),
        truncate=body.truncate,
        notices=body.notices(),
        hints=body.hints(),
    )
    encoded = await service.encode(request)
    return {
        "model": encoded.model,
        "embeddings": encoded.rows,
        "total_duration": nanoseconds(time.monotonic() - started),
        "prompt_eval_count": encoded.tokens,
        **warnings(encoded.notices),
    }


async def embed(service: Service, body: EmbedBody) -> Result:
    """Turn texts into unit vectors."""
    reply = await _embed(service, body)
    return await numbers_response(reply, reply["embeddings"])


async def embed_one(service: Service, body: EmbedBody) -> Result:
    """Turn one `prompt` into a unit vector, as Ollama's older route does."""
    if len(body.input) != 1:
        raise InvalidRequest("This route takes one text, as `prompt`. Use /api/embed for a list.", "prompt")
    reply = await _embed(service, body)
    rows = reply.pop("embeddings")
    return await numbers_response({"embedding": rows[0], **reply}, rows)
