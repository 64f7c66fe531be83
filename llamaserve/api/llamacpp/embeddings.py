"""Embeddings in llama-server's own form: `content` in, and a list of rows out."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from llamaserve.api.encoding import Json, numbers_response, warnings
from llamaserve.api.fields.embedding import EmbeddingsBody
from llamaserve.api.http.route import Result
from llamaserve.service.service import Service

_EUCLIDEAN = 2


class NativeEmbeddingsBody(EmbeddingsBody):
    synonyms: ClassVar[Mapping[str, str]] = {**EmbeddingsBody.synonyms, "content": "input"}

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
    rows[0] |= warnings(encoded.notices)  # a list has no other place for them
    return await numbers_response(rows, encoded.rows)
