from pydantic import Field

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.raw_prompts import RawPrompts, split_prompts
from llamaserve.api.http.route import Result
from llamaserve.api.llamacpp.body import NativeBody
from llamaserve.api.llamacpp.writer import NativeWriter
from llamaserve.api.replies.writer import respond
from llamaserve.service.service import Service


class NativeCompletionBody(NativeBody):
    prompt: RawPrompts

    @classmethod
    def spelled_out(cls, data: Json) -> Json:
        prompt = data.get("prompt")
        return super().spelled_out(data) | {
            "prompt": [*map(_text, prompt)] if isinstance(prompt, list) else _text(prompt)
        }


def _text(prompt: object) -> object:
    return prompt["prompt_string"] if isinstance(prompt, dict) and prompt.keys() == {"prompt_string"} else prompt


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
    prompts = [parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts for parts in request.prompts]
    return await respond(service.generate(request), NativeWriter(body, prompts), body.stream)


async def infill(service: Service, body: InfillBody) -> Result:
    """Write the text between a prefix and a suffix."""
    files = ((file.filename, file.text) for file in body.input_extra)
    request = body.generation().infill(body.input_prefix + body.prompt, body.input_suffix, files)
    return await respond(service.generate(request), NativeWriter(body, [request.prefix]), body.stream)
