"""The body of a chat completion."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field, model_validator

from llamaserve.api.body import Body, Items, ignored
from llamaserve.api.encoding import Json
from llamaserve.api.generation import GenerationBody
from llamaserve.api.messages import ChatMessage, Function, FunctionTool, function_tools, tool_notices
from llamaserve.api.openai.writer import StreamOptions
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.notice import Notice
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


class ChatBody(GenerationBody):
    synonyms: ClassVar[Mapping[str, str]] = {
        **GenerationBody.synonyms,
        "n_probs": "top_logprobs",
        "reasoning_budget_tokens": "reasoning_budget",
        "thinking_budget_tokens": "reasoning_budget",
    }
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationBody.unsupported,
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "function_call": ("none", "auto"),
        "reasoning_format": ("auto", "deepseek"),
        **dict.fromkeys(["audio", "functions", "store", "web_search_options", "chat_template", "echo"], ()),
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
    reasoning_budget: int = Field(-1, ge=-1, description="The most tokens of thinking. -1 sets no limit.")
    reasoning: Reasoning = Field(default_factory=Reasoning)
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    def to_request(self) -> ChatRequest:
        fields = self.generation() | self._tools() | self._thinking()
        if self.max_completion_tokens is not None and self.max_completion_tokens >= 0:
            fields["max_tokens"] = self.max_completion_tokens
        return ChatRequest(
            **fields,
            messages=tuple(message.to_message() for message in self.messages),
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            continue_last=self._continues(),
        )

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices() + tool_notices(self.tools)
        if not (self.add_generation_prompt or self._continues()):
            notices += (ignored("add_generation_prompt", "the last message is not the assistant's"),)
        return notices

    def _continues(self) -> bool:
        return self.continue_final_message or (self.messages[-1].role == "assistant" and not self.add_generation_prompt)

    def _tools(self) -> Json:
        fields: Json = {"tools": function_tools(self.tools), "parallel_calls": self.parallel_tool_calls}
        match self.tool_choice:
            case NamedChoice(function=function):
                return fields | {"tool_choice": "required", "required_tool": function.name}
            case AllowedChoice(allowed_tools=allowed):
                names = {each.function.name for each in allowed.tools}
                kept = tuple(tool for tool in fields["tools"] if tool.name in names)
                if names - {tool.name for tool in kept}:
                    raise InvalidRequest("`tool_choice` allows a tool that is not in `tools`.", "tool_choice")
                return fields | {"tools": kept, "tool_choice": allowed.mode}
            case choice:
                return fields | {"tool_choice": "required" if choice == "any" else choice}

    def _thinking(self) -> Json:
        budget = self.reasoning_budget if self.reasoning_budget >= 0 else self.reasoning.max_tokens
        enabled = self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking
        return {
            "reasoning_effort": self.reasoning_effort or self.reasoning.effort,
            "reasoning_budget": budget if budget >= 0 else None,
            "template_variables": ({} if enabled is None else {"enable_thinking": enabled}) | self.chat_template_kwargs,
        }
