"""Messages and tools as OpenAI's and Ollama's clients send them."""

import json
from collections.abc import Sequence, Set
from typing import Annotated, Literal, Self, get_args

from pydantic import Discriminator, Field, Tag, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, hosted_tool
from llamaserve.api.fields.content import (
    UNSUPPORTED_MEDIA,
    Part,
    Piece,
    content_text,
    place_pictures,
    set_content,
    stand_ins_after_results,
)
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.requests import Message, Tool, ToolCall

ThinkingType = Literal["thinking", "reasoning", "redacted_thinking"]


class ThinkingPart(Body):
    """Reasoning as Mistral's, Anthropic's and Vercel's clients send it back."""

    synonyms = {"text": "thinking", "reasoning": "thinking"}
    harmless = ("closed", "data")

    type: ThinkingType
    thinking: str | Items[Part] = ""


def _part_class(part: object) -> str:
    return "ThinkingPart" if isinstance(part, dict) and part.get("type") in get_args(ThinkingType) else "Part"


AnyPart = Annotated[
    Annotated[Part, Tag("Part")] | Annotated[ThinkingPart, Tag("ThinkingPart")], Discriminator(_part_class)
]


class CalledFunction(Body):
    harmless = ("parsed_arguments",)

    name: str
    arguments: str | Json = "{}"


class Call(Body):
    id: str = ""
    function: CalledFunction

    def to_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.id, self.function.name, text)


class ChatMessage(Body):
    synonyms = {
        "reasoning": "reasoning_content",
        "reasoning_text": "reasoning_content",
        "thinking": "reasoning_content",
        "cot_summary": "reasoning_content",
        "refusal": "content",
        "tool_name": "name",
        "partial": "prefix",
    }
    harmless = ("parsed", "cot_id", "provider_specific_fields", "reasoning_details")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[AnyPart] = ""
    images: Items[str] = Field(
        [], description="Ollama's form: files in base64. Each takes the next `[img]`, or goes first."
    )
    prefix: bool = Field(False, description="On the last message: go on with it.")
    reasoning_content: str = ""
    tool_calls: Items[Call] = Field([])
    function_call: CalledFunction | None = None  # the older form, which the role `function` answers
    tool_call_id: str | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _refuse_audio(self) -> Self:
        if (self.model_extra or {}).get("audio"):
            raise ValueError(f"{UNSUPPORTED_MEDIA}. Remove `audio` from this message")
        return self

    def to_message(self) -> Message:
        calls = self.tool_calls or ([Call(function=self.function_call)] if self.function_call else [])
        pieces: list[Piece] = []
        thoughts = []
        parts = [self.content] if isinstance(self.content, str) else self.content
        for part in parts:
            if not isinstance(part, ThinkingPart):
                pieces += [part] if isinstance(part, str) else part.pieces()
            elif self.role == "assistant":
                thoughts.append(content_text(part.thinking))
            else:  # thinking in a system prompt is an example, and stays in its text
                pieces.append(content_text(part.thinking))
        message = Message(
            role="tool" if self.role == "function" else self.role,
            reasoning=self.reasoning_content or "\n".join(filter(None, thoughts)),
            calls=tuple(call.to_call() for call in calls),
            call_id=self.tool_call_id,
            name=self.name,
        )
        return set_content(message, place_pictures(pieces, self.images))


def _is_tool_result(message: Json) -> bool:
    return message.get("role") in ("tool", "function")


ChatMessages = Annotated[Items[ChatMessage], stand_ins_after_results(_is_tool_result)]


class Function(Body):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    strict: bool = False


class FunctionTool(Body):
    harmless = ("defer_loading",)

    type: str = "function"
    function: Function | None = None

    @model_validator(mode="after")
    def _require_function(self) -> Self:
        if self.type == "function" and self.function is None:
            raise ValueError("A function tool needs `function`, with the `name` inside it")
        return self


def function_tools(tools: list[FunctionTool]) -> tuple[Tool, ...]:
    functions = (tool.function for tool in tools if tool.function)
    return tuple(Tool(each.name, each.description, each.parameters, each.strict) for each in functions)


def allowed_tools(tools: Sequence[Tool], names: Set[str]) -> tuple[Tool, ...]:
    """Returns the tools that `tool_choice` names, and refuses a name that no tool has."""
    if names - {tool.name for tool in tools}:
        raise InvalidRequest("`tool_choice` allows a tool that is not in `tools`.", "tool_choice")
    return tuple(tool for tool in tools if tool.name in names)


def tool_notices(tools: list[FunctionTool]) -> tuple[Notice, ...]:
    """Returns a warning for each tool that is not a function."""
    return tuple(hosted_tool(index, tool.type) for index, tool in enumerate(tools) if tool.function is None)[:20]
