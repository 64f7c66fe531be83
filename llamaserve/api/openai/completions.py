"""Text completions, and filling in the middle."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from llamaserve.api.encoding import Json, to_json
from llamaserve.api.fields.body import ignored
from llamaserve.api.fields.raw_prompts import RawPrompts, detokenize_prompt, split_prompts
from llamaserve.api.http.route import Result
from llamaserve.api.openai.chat import ChatWriter
from llamaserve.api.openai.writer import ChoicesBody, ChoicesWriter
from llamaserve.api.replies.statistics import logprob_entries
from llamaserve.api.replies.writer import respond
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Accepted, Event, Notice, TextDelta, TokenLogprob
from llamaserve.core.requests import CompletionRequest, Generation, InfillRequest
from llamaserve.service.admission import check_limits
from llamaserve.service.reply import Choice
from llamaserve.service.service import Service


class CompletionBody(ChoicesBody):
    prompt: RawPrompts
    suffix: str = Field("", description="The text after the reply, for a model that can fill in the middle.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    def notices(self) -> tuple[Notice, ...]:
        if self.echo and self.logprobs is not None:
            return (*super().notices(), ignored("logprobs of the echoed prompt", "only the reply's are computed"))
        return super().notices()

    def generation(self) -> Generation:
        return replace(super().generation(), top_logprobs=self.logprobs)

    def to_request(self) -> CompletionRequest | InfillRequest:
        if self.suffix:
            return self.to_infill()
        return self.generation().completion(split_prompts(self.prompt))

    def to_infill(self) -> InfillRequest:
        match split_prompts(self.prompt):
            case [[str(prefix)]]:
                return self.generation().infill(prefix, self.suffix)
        raise InvalidRequest("To fill in the middle, `prompt` must be one string.", "prompt")


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    plain_object = chunk_object = "text_completion"
    empty_fields = {"text": ""}

    def __init__(self, body: CompletionBody, request: Generation, echoes: Sequence[str]) -> None:
        super().__init__(body, request)
        self._echoes = echoes  # the text of each prompt, if `echo` is set
        self._offsets: Counter[int] = Counter()  # for each choice, the characters that its logprobs have covered

    def plain_choice(self, index: int, choice: Choice) -> Json:
        return {"text": self._echo(index) + choice.text}

    def choice_frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                return self._text_chunk(event.choice, event.text)
            case Accepted():
                choices = range(len(self._echoes) * self.body.n)
                return "".join(self._text_chunk(choice, self._echo(choice)) for choice in choices)
        return ""

    def _text_chunk(self, choice: int, text: str) -> str:
        return self.chunk(choice, f'"text":{to_json(text)}')

    def _echo(self, choice: int) -> str:
        return self._echoes[choice // self.body.n] if self._echoes else ""

    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json:
        entries, offsets = logprob_entries(tokens), []
        for entry in entries:
            offsets.append(len(self._echo(choice)) + self._offsets[choice])
            self._offsets[choice] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_logprobs_by_text([*entry["top_logprobs"], entry]) for entry in entries],
            "text_offset": offsets,
        }


def _logprobs_by_text(entries: list[Json]) -> dict[str, float]:
    """Maps each token's text to its logprob. Parts of characters can share a text, and the likeliest keeps it."""
    best: dict[str, float] = {}
    for entry in entries:
        best.setdefault(entry["token"], entry["logprob"])
    return best


async def complete(service: Service, body: CompletionBody) -> Result:
    """Continue raw text, with no chat template."""
    request = body.to_request()
    check_limits(request, service.settings)  # before each echo costs a call to the worker
    prompts = split_prompts(body.prompt) if body.echo else ()
    echoes = [await detokenize_prompt(service, request.model, prompt) for prompt in prompts]
    return await respond(service, request, CompletionWriter(body, request, echoes), body.stream)


async def fill_in(service: Service, body: CompletionBody) -> Result:
    """Write the text between `prompt` and `suffix`. Answers as a chat completion, as Mistral's API does."""
    request = body.to_infill()
    return await respond(service, request, ChatWriter(body, request), body.stream)
