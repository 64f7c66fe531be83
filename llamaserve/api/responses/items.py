"""Responses' input items, as messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Discriminator, Tag

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.content import Part, ToolResult, content_pieces, content_text, set_content
from llamaserve.api.responses.tools import ToolDefinition, joined_name, to_arguments
from llamaserve.core.requests import Message, ToolCall


class MessageItem(Body):
    harmless = ("phase",)

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part] = ""

    def to_message(self) -> Message:
        return set_content(Message(self.role), content_pieces(self.content))


class ReasoningItem(Body):
    content: ToolResult = ""
    summary: ToolResult = ""

    def to_message(self) -> Message:
        return Message("assistant", reasoning=content_text(self.content or self.summary))


class CallItem(Body):
    harmless = ("parsed_arguments",)

    call_id: str
    name: str
    namespace: str = ""
    arguments: str = "{}"
    input: str | None = None  # of a custom tool

    def to_message(self) -> Message:
        arguments = self.arguments if self.input is None else to_arguments(self.input)
        return Message("assistant", calls=(ToolCall(self.call_id, joined_name(self.namespace, self.name), arguments),))


class OutputItem(Body):
    harmless = ("name",)

    call_id: str
    output: ToolResult = ""

    def to_message(self) -> Message:
        return set_content(Message("tool", call_id=self.call_id), content_pieces(self.output))


class ToolsItem(Body):
    harmless = ("role",)

    tools: Items[ToolDefinition]


class ReferenceItem(Body):
    id: str


class OtherItem(Body):
    """An item of a type that is not supported, which is left out."""

    type: str

    @classmethod
    def normalize(cls, data: Json) -> Json:
        return {"type": data.get("type")}  # the whole item gets one warning


def _item_class(item: object) -> str:
    """Returns the name of the class that validates an item."""
    match item.get("type") if isinstance(item, dict) else None:
        case "item_reference":
            return "ReferenceItem"
        case None if isinstance(item, dict) and item.keys() <= {"id", "type"}:
            return "ReferenceItem"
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


def is_tool_result(item: Json) -> bool:
    return _item_class(item) == "OutputItem"


Item = Annotated[
    Annotated[MessageItem, Tag("MessageItem")]
    | Annotated[ReasoningItem, Tag("ReasoningItem")]
    | Annotated[CallItem, Tag("CallItem")]
    | Annotated[OutputItem, Tag("OutputItem")]
    | Annotated[ToolsItem, Tag("ToolsItem")]
    | Annotated[ReferenceItem, Tag("ReferenceItem")]
    | Annotated[OtherItem, Tag("OtherItem")],
    Discriminator(_item_class),
]


def to_messages(items: Sequence[Item]) -> Iterator[Message]:
    """Yields the items as messages. One reply's reasoning, text and calls are separate items, and are merged."""
    messages = (item.to_message() for item in items if not isinstance(item, ToolsItem | ReferenceItem | OtherItem))
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        yield from [_merge_messages(run)] if role == "assistant" else run


def _merge_messages(parts: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        content="\n".join(part.content for part in parts if part.content),
        reasoning="\n".join(part.reasoning for part in parts if part.reasoning),
        calls=tuple(call for part in parts for call in part.calls),
        pictures=tuple(picture for part in parts for picture in part.pictures),
        attachments=tuple(attachment for part in parts for attachment in part.attachments),
    )
