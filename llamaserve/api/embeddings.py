"""Embeddings in OpenAI's, llama-server's and Ollama's forms, and rerank in Jina's, Cohere's and TEI's."""

import asyncio
import base64
import math
import struct
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import pydantic_core
from pydantic import Field, field_validator
from starlette.responses import Response

from llamaserve.api.encoding import Json, json_response, warnings_field
from llamaserve.api.fields.body import Body, Items, ModelField
from llamaserve.api.fields.generation import Texts
from llamaserve.api.fields.raw_prompts import TokenId
from llamaserve.api.http.errors import llamacpp_error, ollama_error
from llamaserve.api.http.route import Result, Route
from llamaserve.api.ollama.body import ModelBody
from llamaserve.api.ollama.replies import nanoseconds
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Encoded
from llamaserve.core.requests import EmbedRequest, InputType, RerankRequest
from llamaserve.service.service import Service

Truncate = Annotated[
    bool | None,
    Field(description="`true` cuts a long input, and `false` refuses it. Unset reads it whole, in windows."),
]
_EUCLIDEAN = 2
_MANY_NUMBERS = 2**16  # more floats than this are encoded on a thread; chosen by hand


class EmbeddingFields(ModelField):
    dimensions: int | None = Field(None, ge=1)
    # The names are ours and Voyage's, then Cohere's and NVIDIA's.
    input_type: Literal["query", "document", "search_query", "search_document", "passage"] | None = Field(
        None, description="Chooses the model's prefix for a query or for a document."
    )
    truncate: Truncate = None

    def embed_request(self, inputs: Sequence[str | Sequence[int]]) -> EmbedRequest:
        input_type: InputType = "query" if self.input_type in ("query", "search_query") else "document"
        return EmbedRequest(
            model=self.model or None,
            inputs=inputs,
            dimensions=self.dimensions,
            input_type=input_type if self.input_type else None,
            truncate=self.truncate,
            notices=self.notices(),
        )


class EmbeddingsBody(EmbeddingFields):
    input: str | Items[TokenId] | Items[str | Items[TokenId]]
    encoding_format: Literal["float", "base64"] = "float"

    def to_request(self) -> EmbedRequest:
        if self.input == []:
            raise InvalidRequest("`input` is empty. Give a text or a list of texts.", "input")
        if isinstance(self.input, str):
            return self.embed_request([self.input])
        tokens = [item for item in self.input if isinstance(item, int)]  # a flat list of token ids is one input
        return self.embed_request([tokens] if tokens else [item for item in self.input if not isinstance(item, int)])


async def openai_embed(service: Service, body: EmbeddingsBody) -> Result:
    """Turn texts into unit vectors."""
    encoded = await service.encode(body.to_request())
    vectors = map(_base64, encoded.rows) if body.encoding_format == "base64" else encoded.rows
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return await _vectors_response(_list_reply(encoded, data=data), encoded.rows)


class NativeEmbeddingsBody(EmbeddingsBody):
    synonyms = {"content": "input"}

    encoding_format: Literal["float"] = "float"
    embd_normalize: int = Field(_EUCLIDEAN, description="Only 2: every vector has a Euclidean length of 1.")

    @field_validator("embd_normalize")
    @classmethod
    def _is_euclidean(cls, norm: int) -> int:
        if norm != _EUCLIDEAN:
            raise ValueError("This server gives only vectors of Euclidean length 1. Send 2, or leave the field out")
        return norm


async def llamacpp_embed(service: Service, body: NativeEmbeddingsBody) -> Result:
    """Turn `content` into unit vectors, in llama-server's form."""
    encoded = await service.encode(body.to_request())
    # Each `embedding` is a list of vectors, of which a pooled model has one.
    rows: list[Json] = [{"index": index, "embedding": [row]} for index, row in enumerate(encoded.rows)]
    rows[0] |= warnings_field(encoded.notices)  # a list has no other place for them
    return await _vectors_response(rows, encoded.rows)


class EitherEmbeddingsBody(EmbeddingsBody):
    """For /embeddings, which is llama-server's own path, and also OpenAI's without /v1."""

    @classmethod
    def parse(cls, data: Json) -> EmbeddingsBody:  # type: ignore[override]
        is_native = "content" in data and "input" not in data
        return NativeEmbeddingsBody.parse(data) if is_native else EmbeddingsBody.parse(data)


async def either_embed(service: Service, body: EmbeddingsBody) -> Result:
    """Turn `input` into unit vectors as /v1/embeddings does, or `content` as /embedding does."""
    if isinstance(body, NativeEmbeddingsBody):
        return await llamacpp_embed(service, body)
    return await openai_embed(service, body)


class OllamaEmbedBody(ModelBody, EmbeddingFields):
    synonyms = {"prompt": "input"}

    input: Texts = Field([])


async def ollama_embed(service: Service, body: OllamaEmbedBody) -> Result:
    """Turn texts into unit vectors. With no input, load or unload the model."""
    if body.input:
        reply = await _ollama_reply(service, body)
        return await _vectors_response(reply, reply["embeddings"])
    if body.unloads():
        await service.models.unload(body.model or None)
    elif body.keep_alive is not None:
        await service.load(body.model or None, hints=body.hints())
    return {"model": (await service.models.find(body.model or None)).name, "embeddings": []}


async def ollama_embed_one(service: Service, body: OllamaEmbedBody) -> Result:
    """Turn one `prompt` into a unit vector, as Ollama's older route does."""
    if len(body.input) != 1:
        raise InvalidRequest("This route takes one text, as `prompt`. Use /api/embed for a list.", "prompt")
    reply = await _ollama_reply(service, body)
    rows = reply.pop("embeddings")
    return await _vectors_response({"embedding": rows[0], **reply}, rows)


async def _ollama_reply(service: Service, body: OllamaEmbedBody) -> Json:
    started = time.monotonic()
    encoded = await service.encode(replace(body.embed_request(body.input), hints=body.hints()))
    return {
        "model": encoded.model,
        "embeddings": encoded.rows,
        "total_duration": nanoseconds(time.monotonic() - started),
        "prompt_eval_count": encoded.tokens,
        **warnings_field(encoded.notices),
    }


class Document(Body):
    text: str


class RerankBody(ModelField):
    synonyms = {"top_k": "top_n", "truncation": "truncate", "return_text": "return_documents"}
    unsupported = {
        "truncation_direction": ("Right", "right"),
        **dict.fromkeys(["max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"], ()),
    }

    query: str
    documents: Items[str | Document] = Field([], min_length=1)
    texts: Items[str] = Field([], min_length=1, description="In place of `documents`, for a reply in TEI's form.")
    raw_scores: bool = Field(False, description="Give logits in place of scores from 0 to 1.")
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: Truncate = None


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))  # never overflows
    return (1 if logit >= 0 else small) / (1 + small)


async def rerank(service: Service, body: RerankBody) -> Result:
    """Order documents by their relevance to a query, from 1 down to 0."""
    if bool(body.documents) == bool(body.texts):
        raise InvalidRequest("Give the texts to rank as either `documents` or `texts`.", "documents")
    texts = body.texts or [each if isinstance(each, str) else each.text for each in body.documents]
    request = RerankRequest(
        model=body.model or None, query=body.query, documents=texts, truncate=body.truncate, notices=body.notices()
    )
    encoded = await service.encode(request)
    logits = [row[0] for row in encoded.rows]
    scores = logits if body.raw_scores else list(map(_sigmoid, logits))
    order = sorted(range(len(logits)), key=lambda index: -logits[index])[: body.top_n]
    score_name = "score" if body.texts else "relevance_score"
    results: list[Json] = [{"index": index, score_name: scores[index]} for index in order]
    if body.return_documents:
        for result in results:
            document = {"text": texts[result["index"]]}
            result.update(document if body.texts else {"document": document})
    if body.texts:
        results[0] |= warnings_field(encoded.notices)  # TEI's bare list has no other place for them
        return json_response(results)
    return _list_reply(encoded, results=results)


def _list_reply(encoded: Encoded, **rows: list[Json]) -> Json:
    usage = {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}
    return {"object": "list", "model": encoded.model, **rows, "usage": usage, **warnings_field(encoded.notices)}


def _base64(row: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()


async def _vectors_response(body: Json | list[Json], rows: Sequence[Sequence[float]]) -> Response:
    """Encodes a `body` that holds the vectors `rows`. pydantic writes floats many times faster than `json` does."""

    def write() -> Response:
        # A row becomes a list only for as long as it is being written, and other threads get a turn between two.
        data = pydantic_core.to_json(body, inf_nan_mode="null", fallback=lambda row: [*row])
        return Response(data, media_type="application/json")

    return await asyncio.to_thread(write) if sum(map(len, rows)) > _MANY_NUMBERS else write()


ROUTES = (
    Route("POST", "/v1/embeddings", openai_embed, EmbeddingsBody),
    Route("POST", "/embedding", llamacpp_embed, NativeEmbeddingsBody, llamacpp_error),
    Route("POST", "/embeddings", either_embed, EitherEmbeddingsBody),
    Route("POST", "/api/embed", ollama_embed, OllamaEmbedBody, ollama_error),
    Route("POST", "/api/embeddings", ollama_embed_one, OllamaEmbedBody, ollama_error),
    *(Route("POST", path, rerank, RerankBody) for path in ("/v1/rerank", "/v1/reranking", "/v2/rerank")),
)
