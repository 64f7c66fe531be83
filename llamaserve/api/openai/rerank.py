"""Rerank in the shape that Jina and Cohere share, or in TEI's."""

import math
from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from llamaserve.api.encoding import json_response, warnings
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.embedding import Truncate
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import RerankRequest
from llamaserve.service.service import Service


class Document(Body):
    text: str


class RerankBody(Body):
    synonyms: ClassVar[Mapping[str, str]] = {
        "top_k": "top_n",
        "truncation": "truncate",
        "return_text": "return_documents",
    }
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = dict.fromkeys(
        ["max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"], ()
    ) | {"truncation_direction": ("Right", "right")}

    model: str = ""
    query: str
    documents: Items[str | Document] = Field([], min_length=1)
    texts: Items[str] = Field([], min_length=1, description="In place of `documents`, for a reply in TEI's form.")
    raw_scores: bool = Field(False, description="Give logits in place of scores from 0 to 1.")
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: Truncate = None


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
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
    if body.texts:
        rows = [{"index": i, "score": scores[i]} | ({"text": texts[i]} if body.return_documents else {}) for i in order]
        return json_response([rows[0] | warnings(encoded.notices), *rows[1:]])  # a list has no other place for them
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in order
    ]
    usage = {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}
    return {"object": "list", "model": encoded.model, "results": results, "usage": usage, **warnings(encoded.notices)}
