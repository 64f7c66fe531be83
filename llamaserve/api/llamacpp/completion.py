from typing import Annotated, Self, cast

from pydantic import Field, model_validator

from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.raw_prompts import Parts, RawPrompts, split_prompts
from llamaserve.api.http.route import Result
from llamaserve.api.llamacpp.body import NativeBody
from llamaserve.api.llamacpp.writer import NativeWriter
from llamaserve.api.replies.writer import respond
from llamaserve.core.pictures import MEDIA_MARKER, Picture
from llamaserve.core.requests import RawPrompt
from llamaserve.service.service import Service


class MediaPrompt(Body):
    prompt_string: str
    multimodal_data: Items[str] = Field([], description=f"Pictures in base64, one for each {MEDIA_MARKER}.")

    @model_validator(mode="after")
    def _has_its_markers(self) -> Self:
        pictures, markers = len(self.multimodal_data), self.prompt_string.count(MEDIA_MARKER)
        if pictures and pictures != markers:
            raise ValueError(f"Write {MEDIA_MARKER} once for each picture. There are {markers} for {pictures} pictures")
        return self

    def parts(self) -> RawPrompt:
        first, *others = self.prompt_string.split(MEDIA_MARKER, len(self.multimodal_data))
        parts: list[str | Picture] = [first]
        for data, text in zip(self.multimodal_data, others, strict=True):
            parts += Picture(data), text
        return tuple(parts)


class NativeCompletionBody(NativeBody):
    prompt: RawPrompts | MediaPrompt | Annotated[Items[MediaPrompt | str | Parts], Field(min_length=1)]

    def prompts(self) -> tuple[RawPrompt, ...]:
        given = [self.prompt] if isinstance(self.prompt, MediaPrompt) else self.prompt
        if isinstance(given, str) or not any(isinstance(item, MediaPrompt) for item in given):
            return split_prompts(cast(RawPrompts, given))
        return tuple(
            item.parts() if isinstance(item, MediaPrompt) else tuple(item) if isinstance(item, list) else (item,)
            for item in given
        )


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
    request = body.generation().completion(body.prompts())
    prompts = list(map(_echoed, request.prompts))
    return await respond(service, request, NativeWriter(body, prompts), body.stream)


def _echoed(prompt: RawPrompt) -> object:
    parts = [MEDIA_MARKER if isinstance(part, Picture) else part for part in prompt]
    return parts if any(isinstance(part, int) for part in parts) else "".join(map(str, parts))


async def infill(service: Service, body: InfillBody) -> Result:
    """Write the text between a prefix and a suffix."""
    files = ((file.filename, file.text) for file in body.input_extra)
    request = body.generation().infill(body.input_prefix + body.prompt, body.input_suffix, files)
    return await respond(service, request, NativeWriter(body, [request.prefix]), body.stream)
