from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.generation import GenerationBody
from llamaserve.api.fields.raw_prompts import RawPrompts, split_prompts
from llamaserve.api.http.route import Result
from llamaserve.api.llamacpp.writer import NativeWriter
from llamaserve.api.replies.writer import respond
from llamaserve.core.requests import Generation
from llamaserve.service.service import Service


class NativeBody(GenerationBody):
    synonyms: ClassVar[Mapping[str, str]] = {**GenerationBody.synonyms, "logprobs": "n_probs"}

    max_tokens: int = Field(-1, ge=-2, description="Also `n_predict`. -1 and -2 set no limit.")
    n_probs: int = Field(0, ge=0, le=20)

    def generation(self) -> Generation:
        return replace(super().generation(), top_logprobs=self.n_probs or None)


class NativeCompletionBody(NativeBody):
    prompt: RawPrompts


class ExtraFile(Body):
    filename: str = "tmp"
    text: str


class InfillBody(NativeBody):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Items[ExtraFile] = Field([])
    prompt: str = Field("", description="Goes after `input_prefix`.")


async def complete(service: Service, body: NativeCompletionBody) -> Result:
    """Continue raw text, with no chat template."""
    request = body.generation().completion(split_prompts(body.prompt))
    return await respond(service.generate(request), NativeWriter(), body.stream)


async def infill(service: Service, body: InfillBody) -> Result:
    """Write the text between a prefix and a suffix."""
    files = ((file.filename, file.text) for file in body.input_extra)
    request = body.generation().infill(body.input_prefix + body.prompt, body.input_suffix, files)
    return await respond(service.generate(request), NativeWriter(), body.stream)
