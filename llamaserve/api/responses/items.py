"""Responses' input items, as messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal, Self

from pydantic import Discriminator, Tag, model_validator

from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.messages import Part, joined
from llamaserve.api.fields.tool_results import LEFT_OUT, ToolResult, has_media, result_text
from llamaserve.api.responses.tools import ToolDefinition, joined_name, to_arguments
from llamaserve.core.events import Notice
from llamaserve.core.requests import Message, ToolCall

STATELESS = "This server stores no responses. Send the whole conversation in `input`, with `store: false`"
_UNREAD = Notice("ignored_content", "An input item was left out: this server reads messages, reasoning and tool calls.")


class MessageItem(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part] = ""

    def to_message(self) -> Message:
        return Message(self.role, joined(self.content))


class ReasoningItem(Body):
    content: ToolResult = ""
    summary: ToolResult = ""

    def to_message(self) -> Message:
        return Message("assistant", reasoning=result_text(self.content or self.summary))


class CallItem(Body):
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"
    input: str | None = None  # of a custom tool

    def to_message(self) -> Message:
        arguments = self.arguments if self.input is None else to_arguments(self.input)
        return Message("assistant", calls=(ToolCall(self.call_id, joined_name(self.namespace, self.name), arguments),))


class OutputItem(Body):
    call_id: str
    output: ToolResult = ""

    def to_message(self) -> Message:
        return Message("tool", result_text(self.output), call_id=self.call_id)


class ToolsItem(Body):
    tools: Items[ToolDefinition]


class OtherItem(Body):
    type: str

    @model_validator(mode="after")
    def _is_no_reference(self) -> Self:
        if self.type == "item_reference":
            raise ValueError(STATELESS)
        return self


def _tag(item: object) -> str:
    match item.get("type") if isinstance(item, dict) else None:
        case "message" | None:
            return "MessageItem"
        case "reasoning":
            return "ReasoningItem"
        case "function_call" | "custom_tool_call":
            return "CallItem"
        case "function_call_output" | "custom_tool_call_output":
            return "OutputItem"
        case "additional_tools":
            return "ToolsItem"
    return "OtherItem"


Item = Annotated[
    Annotated[MessageItem, Tag("MessageItem")]
    | Annotated[ReasoningItem, Tag("ReasoningItem")]
    | Annotated[CallItem, Tag("CallItem")]
    | Annotated[OutputItem, Tag("OutputItem")]
    | Annotated[ToolsItem, Tag("ToolsItem")]
    | Annotated[OtherItem, Tag("OtherItem")],
    Discriminator(_tag),
]


def to_messages(items: Sequence[Item]) -> Iterator[Message]:
    """One reply's reasoning, text and calls are separate items, and become one message again."""
    messages = (item.to_message() for item in items if not isinstance(item, ToolsItem | OtherItem))
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        yield from [_merged(run)] if role == "assistant" else run


def omissions(items: Sequence[Item]) -> Iterator[Notice]:
    if any(isinstance(item, OtherItem) for item in items):
        yield _UNREAD
    if any(isinstance(item, OutputItem) and has_media(item.output) for item in items):
        yield LEFT_OUT


def _merged(parts: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        content="\n".join(part.content for part in parts if part.content),
        reasoning="\n".join(part.reasoning for part in parts if part.reasoning),
        calls=tuple(call for part in parts for call in part.calls),
    )
