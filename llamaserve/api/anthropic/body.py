"""The body of a request to Anthropic's Messages API: its turns, their content blocks, and its tools."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, hosted_tool
from llamaserve.api.fields.content import (
    UNSUPPORTED_MEDIA,
    Part,
    PictureSource,
    Piece,
    ToolResult,
    add_file_notice,
    content_pieces,
    extract_text,
    set_content,
    stand_ins_after_results,
)
from llamaserve.api.fields.files import file_fields
from llamaserve.api.fields.generation import ResponseFormat, TextBody
from llamaserve.api.fields.thinking import ThinkingFields
from llamaserve.core.events import Notice
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import ChatRequest, Message, Tool, ToolCall

_BLOCKS = ("text", "image", "document", "thinking", "tool_use", "tool_result")
_LEFT_OUT = Notice("ignored_content", f"A content block was left out: this server reads only {', '.join(_BLOCKS)}.")


class ContentBlock(Body):
    synonyms = {"thinking": "text", "tool_use_id": "id"}
    harmless = ("caller", "parsed_output")

    type: str = "text"
    text: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field({})
    content: ToolResult = ""
    is_error: bool = False
    source: PictureSource = Field(default_factory=PictureSource)
    document: Part | None = Field(None, description="A block of type `document` is read as this part.")

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """Makes a file a `Part`, and reduces a search result to its text and an unsupported block to its type."""
        if file_fields(data):
            return {"type": "document", "document": data}
        if data.get("type") in (*_BLOCKS, None):
            return data
        if data["type"] == "search_result":
            return {"text": extract_text(data)}
        return {"type": data["type"]}  # the blocks of Anthropic's own tools use the same field names for other things

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type == "audio":
            raise ValueError(f"{UNSUPPORTED_MEDIA}. Remove this block")
        if self.type == "image" and not self.source.url:
            raise ValueError("This picture has no data. Give it a `source` of type base64: this server stores no files")
        if self.type == "tool_use" and not self.name:
            raise ValueError("A tool_use block needs a `name`")
        return self

    def pieces(self) -> Sequence[Piece]:
        if self.document:
            return self.document.pieces()
        return [Picture(self.source.url) if self.type == "image" else self.text]


class Turn(Body):
    role: Literal["system", "user", "assistant"]  # Claude Code puts system turns among the others
    content: Items[ContentBlock]

    @field_validator("content", mode="before", json_schema_input_type=str | list[ContentBlock])
    @classmethod
    def _as_blocks(cls, content: object) -> object:
        return [{"text": content}] if isinstance(content, str) else content

    def to_messages(self) -> Iterator[Message]:
        """Yields a tool message for each result, and then one message with the rest of the turn."""
        results = self._blocks("tool_result")
        for block in results:
            result = set_content(Message("tool", call_id=block.id), content_pieces(block.content))
            yield replace(result, content=f"Error: {result.content}") if block.is_error else result
        visible = self._blocks("text", "image", "document")
        if visible or not results:
            calls = (
                ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                for block in self._blocks("tool_use")
            )
            reasoning = "\n".join(block.text for block in self._blocks("thinking"))
            pieces = (piece for block in visible for piece in block.pieces())
            yield set_content(Message(self.role, "", reasoning, tuple(calls)), pieces)

    def _blocks(self, *kinds: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type in kinds]


def _has_tool_result(turn: Json) -> bool:
    """Returns whether a turn's JSON, which is not yet validated, has a tool_result block."""
    content = turn.get("content")
    blocks = content if isinstance(content, list) else []
    return any(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks)


class ToolDefinition(Body):
    harmless = ("defer_loading", "eager_input_streaming")

    type: str = "custom"  # any other is a tool that Anthropic defines
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Json = Field({"type": "object", "properties": {}})
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("A choice of type `tool` needs a `name`")
        return self


class OutputConfig(Body):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesBody(TextBody, ThinkingFields):
    unsupported = {
        **TextBody.unsupported,
        "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        **dict.fromkeys(["container", "mcp_servers"], ()),
    }

    messages: Annotated[Items[Turn], stand_ins_after_results(_has_tool_result)] = Field(min_length=1)
    system: str | Items[Part] = ""
    tools: Items[ToolDefinition] = Field([])
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat = Field(default_factory=ResponseFormat)

    def to_request(self) -> ChatRequest:
        messages = [message for turn in self.messages for message in turn.to_messages()]
        custom_tools = [tool for tool in self.tools if tool.type == "custom"]
        choice = self.tool_choice
        request = replace(
            self.generation().chat([*self._system_messages(), *messages]),
            continue_last=messages[-1].role == "assistant" and not messages[-1].calls,
            schema=(self.output_config.format or self.output_format).to_schema(),
            tools=tuple(Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in custom_tools),
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            required_tool=choice.name if choice.type == "tool" else None,
            most_calls=1 if choice.disable_parallel_tool_use else None,
        )
        return self.apply_thinking(add_file_notice(request), self.output_config.effort)

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices()
        if any(block.type not in _BLOCKS for turn in self.messages for block in turn.content):
            notices += (_LEFT_OUT,)
        hosted = [hosted_tool(index, tool.type) for index, tool in enumerate(self.tools) if tool.type != "custom"]
        return (*notices, *hosted[:20])

    def streams_progress(self) -> bool:
        return False

    def _system_messages(self) -> list[Message]:
        message = set_content(Message("system"), content_pieces(self.system))
        return [message] if message.content else []
