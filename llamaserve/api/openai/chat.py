"""Chat completions."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from llamaserve.api.encoding import Json, to_json, warnings_field
from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.api.fields.content import add_file_notice
from llamaserve.api.fields.generation import GenerationBody, SamplerFields
from llamaserve.api.fields.messages import (
    ChatMessages,
    Function,
    FunctionTool,
    allowed_tools,
    function_tools,
    tool_notices,
)
from llamaserve.api.fields.thinking import ThinkingFields
from llamaserve.api.http.route import Result
from llamaserve.api.openai.writer import ChoicesBody, ChoicesWriter
from llamaserve.api.replies.statistics import logprob_entries
from llamaserve.api.replies.writer import respond
from llamaserve.core.events import (
    Accepted,
    ArgumentsDelta,
    CallStarted,
    Event,
    Notice,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
)
from llamaserve.core.requests import ChatRequest
from llamaserve.service.reply import Choice
from llamaserve.service.service import Service


class NamedChoice(Body):
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class AllowedChoice(Body):
    allowed_tools: AllowedTools


class ChatBody(ChoicesBody, ThinkingFields):
    synonyms = {**SamplerFields.synonyms, "n_probs": "top_logprobs"}
    unsupported = {
        **GenerationBody.unsupported,
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "function_call": ("none", "auto"),
        "reasoning_format": ("auto", "deepseek"),
        **dict.fromkeys(["audio", "web_search_options"], ()),
    }

    messages: ChatMessages = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1, description="Wins over `max_tokens`.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Items[FunctionTool] = Field([])
    tool_choice: Literal["none", "auto", "required", "any"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = Field(None, ge=1)
    documents: Items[str | Json] = Field([], description="For the model to answer from.")
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    overflow: Literal["error", "trim"] | None = Field(None, description="Replaces the catalog's `overflow`.")

    @model_validator(mode="after")
    def _refuse_legacy_functions(self) -> Self:
        """Refuses `functions`. The model would never see them, and would make up what they should have told it."""
        if (self.model_extra or {}).get("functions") and not self.tools:
            raise ValueError(
                '`functions` is not supported. Send each in `tools`, as {"type": "function", "function": ...}'
            )
        return self

    def to_request(self) -> ChatRequest:
        request = replace(
            self.generation().chat(message.to_message() for message in self.messages),
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            continue_last=self._continues_last_message(),
            trims=None if self.overflow is None else self.overflow == "trim",
            tools=function_tools(self.tools),
            most_calls=self.max_tool_calls if self.parallel_tool_calls else 1,
            documents=tuple({"text": each} if isinstance(each, str) else each for each in self.documents),
        )
        if self.max_completion_tokens is not None and self.max_completion_tokens >= 0:
            request = replace(request, max_tokens=self.max_completion_tokens)
        return self.apply_thinking(self._apply_tool_choice(add_file_notice(request)))

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices() + tool_notices(self.tools)
        if not (self.add_generation_prompt or self._continues_last_message()):
            notices += (ignored("add_generation_prompt", "the last message is not the assistant's"),)
        return notices

    def _continues_last_message(self) -> bool:
        last = self.messages[-1]
        is_left_open = last.prefix or not self.add_generation_prompt
        return self.continue_final_message or (last.role == "assistant" and is_left_open)

    def _apply_tool_choice(self, request: ChatRequest) -> ChatRequest:
        match self.tool_choice:
            case NamedChoice(function=function):
                return replace(request, tool_choice="required", required_tool=function.name)
            case AllowedChoice(allowed_tools=allowed):
                kept = allowed_tools(request.tools, {each.function.name for each in allowed.tools})
                return replace(request, tools=kept, tool_choice=allowed.mode)
            case choice:
                return replace(request, tool_choice="required" if choice == "any" else choice)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    plain_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    empty_fields = {"delta": {}}

    def plain_choice(self, index: int, choice: Choice) -> Json:
        return {"message": _message(choice)}

    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json:
        return {"content": logprob_entries(tokens), "refusal": None}

    def choice_frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                return self.chunk(event.choice, f'"delta":{{"content":{to_json(event.text)}}}')
            case ReasoningDelta():
                return self.chunk(event.choice, f'"delta":{{"reasoning_content":{to_json(event.text)}}}')
            case ArgumentsDelta():
                return self._call_chunk(event.choice, {"index": event.index, "function": {"arguments": event.text}})
            case CallStarted():
                return self._call_chunk(event.choice, {"index": event.index, **_call(event.id, event.name, "")})
            case Accepted():
                opening = '"delta":{"role":"assistant","content":""}'
                return "".join(self.chunk(choice, opening) for choice in range(self.body.n))
        return ""

    def _call_chunk(self, choice: int, call: Json) -> str:
        return self.chunk(choice, f'"delta":{{"tool_calls":[{to_json(call)}]}}')


def _message(choice: Choice) -> Json:
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.calls:
        message["content"] = choice.text or None
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in choice.calls]
    return message


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


async def chat(service: Service, body: ChatBody) -> Result:
    """Reply to a conversation."""
    request = body.to_request()
    return await respond(service, request, ChatWriter(body, request), body.stream)


async def count_tokens(service: Service, body: ChatBody) -> Result:
    """Count a conversation's tokens."""
    return {"object": "response.input_tokens", "input_tokens": await service.count_tokens(body.to_request())}


class TemplateBody(ChatBody):
    def notices(self) -> tuple[Notice, ...]:
        """Leaves out the warning about `add_generation_prompt`, which this route always applies."""
        return GenerationBody.notices(self) + tool_notices(self.tools)


async def apply_template(service: Service, body: TemplateBody) -> Result:
    """Show a conversation as the model would get it."""
    prompt, notices = await service.prompt_text(replace(body.to_request(), opens_reply=body.add_generation_prompt))
    return {"prompt": prompt, **warnings_field(notices)}
