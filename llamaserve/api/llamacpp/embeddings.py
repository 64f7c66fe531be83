"""Embeddings in llama-server's own form: `content` in, and a list of rows out."""

from typing import Literal

from pydantic import Field, field_validator

from llamaserve.api.encoding import Json, embeddings_response, warnings_field
from llamaserve.api.fields.embedding import EmbeddingsBody
from llamaserve.api.http.route import Result
from llamaserve.service.service import Service

_EUCLIDEAN = 2


class NativeEmbeddingsBody(EmbeddingsBody):
    synonyms = {**EmbeddingsBody.synonyms, "content": "input"}

    encoding_format: Literal["float"] = "float"
    embd_normalize: int = Field(_EUCLIDEAN, description="Only 2: every vector has a Euclidean length of 1.")

    @field_validator("embd_normalize")
    @classmethod
    def _is_euclidean(cls, norm: int) -> int:
        if norm != _EUCLIDEAN:
            raise ValueError("This server gives only vectors of Euclidean length 1. Send 2, or leave the field out")
        return norm


async def embed(service: Service, body: NativeEmbeddingsBody) -> Result:
    """Turn `content` into unit vectors, in llama-server's form."""
    encoded = await service.encode(body.to_request())
    # Each `embedding` is a list of vectors, of which a pooled model has one.
    rows: list[Json] = [{"index": index, "embedding": [row]} for index, row in enumerate(encoded.rows)]
    rows[0] |= warnings_field(encoded.notices)  # a list has no other place for them
    return await embeddings_response(rows, encoded.rows)
