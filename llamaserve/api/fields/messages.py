"""Messages and tools as OpenAI's and Ollama's clients send them."""

import json
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.api.fields.content import NOT_READ, Part, Piece, text_of, with_content
from llamaserve.api.fields.picture_tags import with_pictures_at_tags
from llamaserve.api.fields.tool_files import without_tool_files
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.requests import Message, Tool, ToolCall

ThinkingType = Literal["thinking", "reasoning", "redacted_thinking"]


class ThinkingPart(Body):
    """Reasoning as Mistral's, Anthropic's and Vercel's clients send it back."""

    synonyms: ClassVar[Mapping[str, str]] = {"text": "thinking", "reasoning": "thinking"}
    harmless: ClassVar[Collection[str]] = ("closed", "data")

    type: ThinkingType
    thinking: str | Items[Part] = ""


def _kind_of(part: object) -> str:
    return "ThinkingPart" if isinstance(part, dict) and part.get("type") in get_args(ThinkingType) else "Part"


AnyPart = Annotated[
    Annotated[Part, Tag("Part")] | Annotated[ThinkingPart, Tag("ThinkingPart")], Discriminator(_kind_of)
]


class CalledFunction(Body):
    harmless: ClassVar[Collection[str]] = ("parsed_arguments",)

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
    synonyms: ClassVar[Mapping[str, str]] = {
        "reasoning": "reasoning_content",
        "reasoning_text": "reasoning_content",
        "thinking": "reasoning_content",
        "cot_summary": "reasoning_content",
        "refusal": "content",
        "tool_name": "name",
        "partial": "prefix",
    }
    harmless: ClassVar[Collection[str]] = ("parsed", "cot_id", "provider_specific_fields", "reasoning_details")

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
    def _has_no_audio(self) -> Self:
        if (self.model_extra or {}).get("audio"):
            raise ValueError(f"{NOT_READ}. Remove `audio` from this message")
        return self

    def to_message(self) -> Message:
        calls = self.tool_calls or ([Call(function=self.function_call)] if self.function_call else [])
        pieces: list[Piece] = []
        thoughts = []
        for part in [self.content] if isinstance(self.content, str) else self.content:
            if not isinstance(part, ThinkingPart):
                pieces.append(part if isinstance(part, str) else part.piece())
            elif self.role == "assistant":
                thoughts.append(text_of(part.thinking))
            else:  # a system prompt's are an example, and stay in its text
                pieces.append(text_of(part.thinking))
        message = Message(
            role="tool" if self.role == "function" else self.role,
            reasoning=self.reasoning_content or "\n".join(filter(None, thoughts)),
            calls=tuple(call.to_call() for call in calls),
            call_id=self.tool_call_id,
            name=self.name,
        )
        return with_content(message, with_pictures_at_tags(pieces, self.images))


def _without_tool_files(messages: object) -> object:
    return without_tool_files(messages, lambda message: message.get("role") in ("tool", "function"))


ChatMessages = Annotated[Items[ChatMessage], BeforeValidator(_without_tool_files)]


class Function(Body):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    strict: bool = False


class FunctionTool(Body):
    harmless: ClassVar[Collection[str]] = ("defer_loading",)

    type: str = "function"
    function: Function | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type == "function" and self.function is None:
            raise ValueError("A function tool needs `function`, with the `name` inside it")
        return self


def function_tools(tools: list[FunctionTool]) -> tuple[Tool, ...]:
    functions = (tool.function for tool in tools if tool.function)
    return tuple(Tool(each.name, each.description, each.parameters, each.strict) for each in functions)


def allowed_tools(tools: Sequence[Tool], names: Set[str]) -> tuple[Tool, ...]:
    if names - {tool.name for tool in tools}:
        raise InvalidRequest("`tool_choice` allows a tool that is not in `tools`.", "tool_choice")
    return tuple(tool for tool in tools if tool.name in names)


def tool_notices(tools: list[FunctionTool]) -> tuple[Notice, ...]:
    others = [f"tools[{index}]" for index, tool in enumerate(tools) if tool.function is None]
    return (ignored(", ".join(others[:20]), "only function tools are supported here"),) if others else ()
