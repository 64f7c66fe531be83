"""The body of a chat completion."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, model_validator

from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.api.fields.generation import GenerationBody, ThinkingFields
from llamaserve.api.fields.messages import (
    ChatMessage,
    Function,
    FunctionTool,
    allowed_tools,
    function_tools,
    tool_notices,
)
from llamaserve.api.openai.writer import StreamOptions
from llamaserve.core.events import Notice
from llamaserve.core.requests import ChatRequest


class NamedChoice(Body):
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice]


class AllowedChoice(Body):
    allowed_tools: AllowedTools


class Reasoning(Body):
    """OpenRouter's form, which apps send to any server."""

    effort: str | None = None
    max_tokens: int = Field(-1, ge=-1)
    enabled: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, given: object) -> object:
        """Apps that pass llama-server's settings on send "on", "off" or "auto"."""
        return {"enabled": None if given == "auto" else given} if isinstance(given, bool | str) else given


class ChatBody(GenerationBody, ThinkingFields):
    synonyms: ClassVar[Mapping[str, str]] = {**GenerationBody.synonyms, "n_probs": "top_logprobs"}
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.unsupported,
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "function_call": ("none", "auto"),
        "reasoning_format": ("auto", "deepseek"),
        **dict.fromkeys(["audio", "functions", "web_search_options"], ()),
    }

    messages: Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=-1, description="Wins over `max_tokens`.")
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Items[FunctionTool] = Field([])
    tool_choice: Literal["none", "auto", "required", "any"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def to_request(self) -> ChatRequest:
        request = replace(
            self.generation().chat(message.to_message() for message in self.messages),
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            continue_last=self._continues(),
            tools=function_tools(self.tools),
            parallel_calls=self.parallel_tool_calls,
        )
        if self.max_completion_tokens is not None and self.max_completion_tokens >= 0:
            request = replace(request, max_tokens=self.max_completion_tokens)
        asked, effort = self.reasoning, self.reasoning_effort or self.reasoning.effort
        return self.with_thinking(self._with_tool_choice(request), effort, asked.max_tokens, asked.enabled)

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices() + tool_notices(self.tools)
        if not (self.add_generation_prompt or self._continues()):
            notices += (ignored("add_generation_prompt", "the last message is not the assistant's"),)
        return notices

    def _continues(self) -> bool:
        return self.continue_final_message or (self.messages[-1].role == "assistant" and not self.add_generation_prompt)

    def _with_tool_choice(self, request: ChatRequest) -> ChatRequest:
        match self.tool_choice:
            case NamedChoice(function=function):
                return replace(request, tool_choice="required", required_tool=function.name)
            case AllowedChoice(allowed_tools=allowed):
                kept = allowed_tools(request.tools, {each.function.name for each in allowed.tools})
                return replace(request, tools=kept, tool_choice=allowed.mode)
            case choice:
                return replace(request, tool_choice="required" if choice == "any" else choice)
