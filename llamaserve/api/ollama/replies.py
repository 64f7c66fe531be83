"""/api/chat and /api/generate."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from llamaserve.api.encoding import Json, warnings_field
from llamaserve.api.fields.body import Items, ignored
from llamaserve.api.fields.content import place_pictures, place_pictures_in_raw_prompt, set_content
from llamaserve.api.fields.messages import ChatMessages, FunctionTool, function_tools, tool_notices
from llamaserve.api.fields.tool_files import add_file_notice
from llamaserve.api.http.route import Result
from llamaserve.api.ollama.body import ModelBody
from llamaserve.api.ollama.writer import LineWriter
from llamaserve.api.replies.writer import respond
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.requests import ChatRequest, Generation, Message, TextRequest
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
