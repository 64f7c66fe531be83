"""/api/chat and /api/generate, which reply with one JSON object a line."""

import time
from dataclasses import replace
from typing import Literal

from pydantic import Field

from llamaserve.api.encoding import Json, from_json, json_line, timestamp, to_json, warnings_field
from llamaserve.api.fields.body import Items, ignored
from llamaserve.api.fields.content import add_file_notice, place_pictures, place_pictures_in_raw_prompt, set_content
from llamaserve.api.fields.messages import ChatMessages, FunctionTool, function_tools, tool_notices
from llamaserve.api.http.errors import ollama_error
from llamaserve.api.http.route import Result
from llamaserve.api.ollama.body import ModelBody
from llamaserve.api.replies.statistics import logprob_entries
from llamaserve.api.replies.writer import Writer, respond
from llamaserve.core.errors import InvalidRequest, LlamaserveError
from llamaserve.core.events import Event, Finished, Notice, ReasoningDelta, TextDelta
from llamaserve.core.requests import ChatRequest, Generation, Message, TextRequest, ToolCall
from llamaserve.service.service import Service


class ReplyBody(ModelBody):
    unsupported = {
        "tool_choice": ("auto",),
        **dict.fromkeys(["template", "context", "response_format", "chat_template_kwargs", "shift"], ()),
    }

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = Field(None, union_mode="left_to_right", description="On, off, or a reasoning effort.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def generation(self) -> Generation:
        return replace(
            self.options.generation(),
            model=self.model or None,
            schema={"type": "object"} if self.format == "json" else (self.format or None),
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            notices=self.notices(),
            hints=self.hints(),
        )

    def apply_thinking(self, request: ChatRequest) -> ChatRequest:
        if isinstance(self.think, str):
            return replace(request, reasoning_effort=self.think)
        return request if self.think is None else replace(request, template_variables={"enable_thinking": self.think})


class OllamaChatBody(ReplyBody):
    messages: ChatMessages = Field([])
    tools: Items[FunctionTool] = Field([])
    truncate: bool | None = Field(None, description="Drop the oldest turns of a conversation that is too long.")

    def notices(self) -> tuple[Notice, ...]:
        return super().notices() + tool_notices(self.tools)


class GenerateBody(ReplyBody):
    unsupported = {**ReplyBody.unsupported, "truncate": ()}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] = Field([], description="Files in base64. Each takes the next `[img]`, or goes first.")
    raw: bool = Field(False, description="Use the prompt as it is, with no chat template.")

    def notices(self) -> tuple[Notice, ...]:
        unused = [name for name in ("system", "think") if getattr(self, name) and (self.raw or self.suffix)]
        return (*super().notices(), *(ignored(name, "this prompt has no chat template") for name in unused))

    def to_request(self) -> TextRequest:
        generation = self.generation()
        if self.suffix and self.images:
            raise InvalidRequest("A request with `suffix` can't have pictures. Remove one of the two.", "images")
        if self.suffix:
            return generation.infill(self.prompt, self.suffix)
        if self.raw:
            return generation.completion((tuple(place_pictures_in_raw_prompt(self.prompt, self.images)),))
        pieces = place_pictures([self.prompt], self.images)
        system = [Message("system", self.system)] if self.system else []
        return self.apply_thinking(generation.chat([*system, set_content(Message("user"), pieces)]))


class LineWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, model: str, chat: bool) -> None:
        super().__init__()
        self._model = model  # as the client wrote it, since some clients compare the two
        self._chat = chat
        self._started = time.time()
        self._created = timestamp(self._started)

    def line(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        """Returns one object of the reply, with any logprobs that wait for their text."""
        fields: Json = {"role": "assistant", "content": text} if self._chat else {"response": text}
        if thinking:
            fields["thinking"] = thinking
        if calls:
            fields["tool_calls"] = calls
        line: Json = {"model": self._model or self.reply.model, "created_at": self._created, "done": False}
        tokens = self.reply.choice(0).take_logprobs()
        if tokens:
            line["logprobs"] = logprob_entries(tokens)
        return line | ({"message": fields} if self._chat else fields)

    def plain_reply(self) -> Json:
        [choice], [finished] = self.reply.choices, self.reply.ends
        calls, unfinished = _split_calls(choice.calls)
        return self.line(choice.text + unfinished, choice.reasoning, calls) | self._done_fields(finished)

    def event_frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                return json_line(self.line(event.text))
            case ReasoningDelta():
                return json_line(self.line(thinking=event.text))
            case Finished():  # Ollama sends calls whole, so they have waited for the end
                calls, unfinished = _split_calls(self.reply.choice(0).calls)
                calls_line = json_line(self.line(unfinished, calls=calls)) if calls or unfinished else ""
                return calls_line + json_line(self.line() | self._done_fields(event))
        return ""

    def heartbeat(self) -> str:
        return json_line(self.line())  # clients parse every line, even an empty one

    def failure(self, error: LlamaserveError) -> str:
        return json_line(ollama_error(error))

    def _done_fields(self, finished: Finished) -> Json:
        total = time.time() - self._started
        timings = finished.timings
        return {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            "stop_cause": finished.cause,
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(max(0, total - timings.prompt_seconds - timings.reply_seconds)),
            "prompt_eval_count": finished.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(timings.prompt_seconds),
            "eval_count": finished.usage.completion_tokens,
            "eval_duration": nanoseconds(timings.reply_seconds),
            **warnings_field(finished.notices),
        }


def _split_calls(calls: list[ToolCall]) -> tuple[list[Json], str]:
    """Returns the complete calls, and as text those that were cut short, since Ollama's arguments must be an object."""
    whole: list[Json] = []
    unfinished = ""
    for call in calls:
        try:
            arguments = from_json(call.arguments)
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            whole.append({"id": call.id, "function": {"index": len(whole), "name": call.name, "arguments": arguments}})
        else:
            unfinished += f'{{"name": {to_json(call.name)}, "arguments": {call.arguments}'
    return whole, unfinished


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


async def chat(service: Service, body: OllamaChatBody) -> Result:
    """Reply to a conversation. With no messages, load or unload the model."""
    writer = LineWriter(body.model, chat=True)
    if not body.messages:
        return await _load_or_unload(service, body, writer)
    last = body.messages[-1]
    request = replace(
        body.generation().chat(message.to_message() for message in body.messages),
        tools=function_tools(body.tools),
        trims=body.truncate,
        continue_last=last.role == "assistant" and not last.tool_calls,
    )
    return await respond(service, body.apply_thinking(add_file_notice(request)), writer, body.stream)


async def generate(service: Service, body: GenerateBody) -> Result:
    """Reply to one prompt. With no prompt, load or unload the model."""
    writer = LineWriter(body.model, chat=False)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(service, body, writer)
    return await respond(service, body.to_request(), writer, body.stream)


async def _load_or_unload(service: Service, body: ReplyBody, writer: LineWriter) -> Json:
    name = body.model or None
    if body.unloads():
        await service.models.unload(name)
        return writer.line() | {"done": True, "done_reason": "unload"}
    notices = await service.load(name, body.notices(), body.hints())
    return writer.line() | {"done": True, "done_reason": "load"} | warnings_field(notices)
