import time
from dataclasses import replace

from pydantic import Field

from llamaserve.api.encoding import Json, embeddings_response, warnings_field
from llamaserve.api.fields.embedding import EmbeddingFields
from llamaserve.api.fields.generation import Texts
from llamaserve.api.http.route import Result
from llamaserve.api.ollama.body import ModelBody
from llamaserve.api.ollama.writer import nanoseconds
from llamaserve.core.errors import InvalidRequest
from llamaserve.service.service import Service


class EmbedBody(ModelBody, EmbeddingFields):
    synonyms = {"prompt": "input"}

    input: Texts = Field([])


async def _embed(service: Service, body: EmbedBody) -> Json:
    """Returns the reply of /api/embed. A request with no input loads or unloads the model."""
    if not body.input:
        if body.unloads():
            await service.models.unload(body.model or None)
        elif body.keep_alive is not None:
            await service.load(body.model or None, hints=body.hints())
        return {"model": (await service.models.find(body.model or None)).name, "embeddings": []}
    started = time.monotonic()
    encoded = await service.encode(replace(body.embed_request(body.input), hints=body.hints()))
    return {
        "model": encoded.model,
        "embeddings": encoded.rows,
        "total_duration": nanoseconds(time.monotonic() - started),
        "prompt_eval_count": encoded.tokens,
        **warnings_field(encoded.notices),
    }


async def embed(service: Service, body: EmbedBody) -> Result:
    """Turn texts into unit vectors."""
    reply = await _embed(service, body)
    return await embeddings_response(reply, reply["embeddings"])


async def embed_one(service: Service, body: EmbedBody) -> Result:
    """Turn one `prompt` into a unit vector, as Ollama's older route does."""
    if len(body.input) != 1:
        raise InvalidRequest("This route takes one text, as `prompt`. Use /api/embed for a list.", "prompt")
    reply = await _embed(service, body)
    rows = reply.pop("embeddings")
    return await embeddings_response({"embedding": rows[0], **reply}, rows)
