"""/completions, which is llama-server's own path, and also OpenAI's without /v1. The body says whose client it is."""

from llamaserve.api.encoding import Json
from llamaserve.api.http.route import Result, Route
from llamaserve.api.llamacpp import completion as native_completion
from llamaserve.api.llamacpp.completion import NativeCompletionBody
from llamaserve.api.openai import completions
from llamaserve.api.openai.completions import CompletionBody
from llamaserve.service.service import Service


class EitherCompletionBody(CompletionBody):
    @classmethod
    def parse(cls, data: Json) -> CompletionBody | NativeCompletionBody:  # type: ignore[override]
        """Returns llama-server's body if it has `n_predict`, and neither of OpenAI's `model` and `max_tokens`."""
        is_native = "n_predict" in data and "model" not in data and "max_tokens" not in data
        return NativeCompletionBody.parse(data) if is_native else CompletionBody.parse(data)


async def complete(service: Service, body: CompletionBody | NativeCompletionBody) -> Result:
    """Continue raw text as /v1/completions does, or as /completion does for `n_predict` with no `model`."""
    if isinstance(body, NativeCompletionBody):
        return await native_completion.complete(service, body)
    return await completions.complete(service, body)


ROUTES = (Route("POST", "/completions", complete, EitherCompletionBody),)
