"""OpenAI's embeddings, and rerank in the shape that Jina and Cohere share or in TEI's."""

import base64
import math
import struct
from collections.abc import Sequence

from pydantic import Field

from llamaserve.api.encoding import Json, embeddings_response, json_response, warnings_field
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.embedding import EmbeddingsBody, Truncate
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Encoded
from llamaserve.core.requests import RerankRequest
from llamaserve.service.service import Service


def _list_reply(encoded: Encoded, **rows: list[Json]) -> Json:
    usage = {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}
    return {"object": "list", "model": encoded.model, **rows, "usage": usage, **warnings_field(encoded.notices)}


def _base64(row: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()


async def embed(service: Service, body: EmbeddingsBody) -> Result:
    """Turn texts into unit vectors."""
    encoded = await service.encode(body.to_request())
    vectors = map(_base64, encoded.rows) if body.encoding_format == "base64" else encoded.rows
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return await embeddings_response(_list_reply(encoded, data=data), encoded.rows)


class Document(Body):
    text: str


class RerankBody(Body):
    synonyms = {
        "top_k": "top_n",
        "truncation": "truncate",
        "return_text": "return_documents",
    }
    unsupported = {
        "truncation_direction": ("Right", "right"),
        **dict.fromkeys(["max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"], ()),
    }

    model: str = ""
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
