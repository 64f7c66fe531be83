"""llama-server's /completion and /infill."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Self, cast

from pydantic import Field, model_validator

from llamaserve.api.encoding import Json, sse, warnings_field
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.generation import GenerationBody
from llamaserve.api.fields.raw_prompts import Parts, RawPrompts, split_prompts
from llamaserve.api.http.errors import llamacpp_error
from llamaserve.api.http.route import Result
from llamaserve.api.replies.statistics import ProgressFields, logprob_entries, timings
from llamaserve.api.replies.writer import Writer, respond
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Event, Finished, TextDelta, TokenProgress
from llamaserve.core.pictures import MEDIA_MARKER, Picture
from llamaserve.core.requests import Generation, RawPrompt
from llamaserve.service.service import Service

_STOP_TYPES = {"end_token": "eos", "grammar": "eos", "stop_string": "word"}


class NativeBody(GenerationBody):
    """The fields that /completion and /infill share."""

    synonyms = {**GenerationBody.synonyms, "logprobs": "n_probs"}

    max_tokens: int = Field(-1, ge=-2, description="Also `n_predict`. -1 and -2 leave it to the catalog.")
    n_probs: int = Field(0, ge=0, le=20)
    return_tokens: bool = Field(False, description="Give the reply's token ids, with its last chunk.")
    response_fields: Items[str] = Field([], description="The only fields to give. `a/b` is `b` inside `a`.")

    def generation(self) -> Generation:
        return replace(super().generation(), top_logprobs=self.n_probs or None)


class MediaPrompt(Body):
    prompt_string: str
    multimodal_data: Items[str] = Field([], description=f"Pictures in base64, one for each {MEDIA_MARKER}.")

    @model_validator(mode="after")
    def _check_markers(self) -> Self:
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
        return tuple(item.parts() if isinstance(item, MediaPrompt) else split_prompts([item])[0] for item in given)


class ExtraFile(Body):
    filename: str = "tmp"
    text: str


class InfillBody(NativeBody):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Items[ExtraFile] = Field([])
    prompt: str = Field("", description="Goes after `input_prefix`.")


class NativeWriter(Writer):
    def __init__(self, body: NativeBody, prompts: Sequence[object]) -> None:
        super().__init__()
        self._body = body
        self._prompts = prompts
        self._progress = ProgressFields(body)

    def plain_reply(self) -> Json | list[Json]:
        results = [self._final_object(finished) for finished in self.reply.ends]
        return results if len(results) > 1 else results[0]

    def event_frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                content = self._content_fields(event.choice, event.text)
                progress = self._progress.decode_fields(event.choice)
                return sse({"index": event.choice, **content, "stop": False, **progress})
            case TokenProgress():
                progress = self._progress.prefill_fields(event)
                return sse({"index": event.choice, "content": "", "stop": False, **progress}) if progress else ""
            case Finished():
                return sse(self._final_object(event))
        return ""

    def heartbeat(self) -> str:
        return sse({"index": self.reply.first_unfinished, "content": "", "stop": False})

    def failure(self, error: LlamaserveError) -> str:
        return sse(llamacpp_error(error))

    def _content_fields(self, choice: int, text: str) -> Json:
        tokens = self.reply.choice(choice).take_logprobs()
        return {"content": text, "completion_probabilities": logprob_entries(tokens)} if tokens else {"content": text}

    def _final_object(self, finished: Finished) -> Json:
        """Returns a choice of a plain reply, or its last chunk in a stream, where the text has gone before."""
        text = self.reply.choice(finished.choice).text
        usage, body = finished.usage, self._body
        requested = {"n_predict": body.max_tokens, "seed": body.seed, "stop": body.stop}
        fields = self._content_fields(finished.choice, "" if body.stream else text) | {
            "index": finished.choice,
            "model": self.reply.model,
            "prompt": self._prompts[finished.choice // body.n],
            "generation_settings": self.reply.sampling.model_dump() | requested,
            "tokens": finished.tokens if body.return_tokens else (),
            "has_new_line": "\n" in text,
            "stop": True,
            "stop_type": _STOP_TYPES.get(finished.cause, "limit"),
            "stop_cause": finished.cause,
            "stopping_word": finished.stop_string or "",
            "truncated": finished.cause == "context_full",
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": usage.prompt_tokens + usage.completion_tokens,  # what the cache holds now
            "timings": timings(finished),
        }
        selected = _select_fields(fields, body.response_fields) if body.response_fields else fields
        return selected | warnings_field(finished.notices)


def _select_fields(fields: Json, paths: list[str]) -> Json:
    """Returns the fields that `paths` name, where `a/b` is `b` inside `a`."""
    by_path = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict):
            by_path |= {f"{name}/{key}": inner for key, inner in value.items()}
    return {path: value for path, value in by_path.items() if path in paths}


async def complete(service: Service, body: NativeCompletionBody) -> Result:
    """Continue raw text, with no chat template."""
    request = body.generation().completion(body.prompts())
    prompts = list(map(_echoed_prompt, request.prompts))
    return await respond(service, request, NativeWriter(body, prompts), body.stream)


def _echoed_prompt(prompt: RawPrompt) -> object:
    """Returns a prompt as the reply repeats it: one text, or a list of its parts if it has token ids."""
    parts = [MEDIA_MARKER if isinstance(part, Picture) else part for part in prompt]
    return parts if any(isinstance(part, int) for part in parts) else "".join(map(str, parts))


async def infill(service: Service, body: InfillBody) -> Result:
    """Write the text between a prefix and a suffix."""
    files = ((file.filename, file.text) for file in body.input_extra)
    request = body.generation().infill(body.input_prefix + body.prompt, body.input_suffix, files)
    return await respond(service, request, NativeWriter(body, [request.prefix]), body.stream)
