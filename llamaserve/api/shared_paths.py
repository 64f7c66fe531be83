"""The two paths that are llama-server's own, and also OpenAI's without their /v1. The body says whose client it is."""

from llamaserve.api.encoding import Json
from llamaserve.api.fields.embedding import EmbeddingsBody
from llamaserve.api.http.route import Result, Route
from llamaserve.api.llamacpp import completion as native_completion
from llamaserve.api.llamacpp import embeddings as native_embeddings
from llamaserve.api.llamacpp.completion import NativeCompletionBody
from llamaserve.api.llamacpp.embeddings import NativeEmbeddingsBody
from llamaserve.api.openai import completions, embeddings
from llamaserve.api.openai.completions import CompletionBody
from llamaserve.service.service import Service


class EitherCompletionBody(CompletionBody):
    @classmethod
    def parse(cls, data: Json) -> CompletionBody | NativeCompletionBody:  # type: ignore[override]
        """Returns llama-server's body for `n_predict` with no `model`, which OpenAI's clients always send."""
        is_native = "n_predict" in data and "model" not in data and "max_tokens" not in data
        return NativeCompletionBody.parse(data) if is_native else CompletionBody.parse(data)


class EitherEmbeddingsBody(EmbeddingsBody):
    @classmethod
    def parse(cls, data: Json) -> EmbeddingsBody:  # type: ignore[override]
        """Returns llama-server's body for `content` with no `input`."""
        is_native = "content" in data and "input" not in data
        return NativeEmbeddingsBody.parse(data) if is_native else EmbeddingsBody.parse(data)


async def complete(service: Service, body: CompletionBody | NativeCompletionBody) -> Result:
    """Continue raw text as /v1/completions does, or as /completion does for `n_predict` with no `model`."""
    if isinstance(body, NativeCompletionBody):
        return await native_completion.complete(service, body)
    return await completions.complete(service, body)


async def embed(service: Service, body: EmbeddingsBody) -> Result:
    """Turn `input` into unit vectors as /v1/embeddings does, or `content` as /embedding does."""
    if isinstance(body, NativeEmbeddingsBody):
        return await native_embeddings.embed(service, body)
    return await embeddings.embed(service, body)


ROUTES = (
    Route("POST", "/completions", complete, EitherCompletionBody),
    Route("POST", "/embeddings", embed, EitherEmbeddingsBody),
)
