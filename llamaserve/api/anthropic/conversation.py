"""Anthropic's turns and their content blocks, as messages."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.content import (
    NOT_READ,
    PictureSource,
    Piece,
    ToolResult,
    pieces_of,
    text_inside,
    with_content,
)
from llamaserve.core.events import Notice
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import Message, ToolCall

_READ = ("text", "image", "thinking", "tool_use", "tool_result")
_UNREAD = Notice("ignored_content", f"A content block was left out: this server reads only {', '.join(_READ)}.")


class ContentBlock(Body):
    synonyms: ClassVar[Mapping[str, str]] = {"thinking": "text", "tool_use_id": "id"}
    harmless: ClassVar[Collection[str]] = ("caller", "parsed_output")

    type: str = "text"
    text: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field({})
    content: ToolResult = ""
    is_error: bool = False
    source: PictureSource = Field(default_factory=PictureSource)

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, data: object) -> object:
        if not isinstance(data, dict) or data.get("type") in (*_READ, None):
            return data
        if data["type"] == "search_result":
            return {"text": text_inside(data)}
        return {"type": data["type"]}  # the blocks of Anthropic's own tools use the same field names for other things

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.type in ("document", "audio"):
            raise ValueError(f"{NOT_READ}. Remove this block")
        if self.type == "image" and not self.source.url:
            raise ValueError("This picture has no data. Give it a `source` of type base64: this server stores no files")
        if self.type == "tool_use" and not self.name:
            raise ValueError("A tool_use block needs a `name`")
        return self

    def piece(self) -> Piece:
        return Picture(self.source.url) if self.type == "image" else self.text


class Turn(Body):
    role: Literal["system", "user", "assistant"]  # Claude Code puts system turns among the others
    content: Items[ContentBlock]

    @field_validator("content", mode="before", json_schema_input_type=str | list[ContentBlock])
    @classmethod
    def _as_blocks(cls, content: object) -> object:
        return [{"text": content}] if isinstance(content, str) else content

    def to_messages(self) -> Iterator[Message]:
        results = self._blocks("tool_result")
        for block in results:
            result = with_content(Message("tool", call_id=block.id), pieces_of(block.content))
            yield replace(result, content=f"Error: {result.content}") if block.is_error else result
        if (said := self._blocks("text", "image")) or not results:
            calls = (
                ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                for block in self._blocks("tool_use")
            )
            reasoning = "\n".join(block.text for block in self._blocks("thinking"))
            yield with_content(Message(self.role, "", reasoning, tuple(calls)), (block.piece() for block in said))

    def omissions(self) -> Iterator[Notice]:
        yield from (_UNREAD for block in self.content if block.type not in _READ)

    def _blocks(self, *kinds: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type in kinds]


def has_tool_result(turn: Json) -> bool:
    """Takes a turn's JSON before it is validated."""
    content = turn.get("content")
    blocks = content if isinstance(content, list) else []
    return any(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks)
