"""Anthropic's turns and their content blocks, as messages."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.messages import TEXT_ONLY
from llamaserve.api.fields.tool_results import LEFT_OUT, ToolResult, has_media, result_text
from llamaserve.core.events import Notice
from llamaserve.core.requests import Message, ToolCall

_READ = ("text", "thinking", "tool_use", "tool_result")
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

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, data: object) -> object:
        # The blocks of Anthropic's own tools use the same field names for other things.
        return {"type": data["type"]} if isinstance(data, dict) and data.get("type") not in (*_READ, None) else data

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.type in ("image", "document", "audio"):
            raise ValueError(f"{TEXT_ONLY}. Remove this block")
        if self.type == "tool_use" and not self.name:
            raise ValueError("A tool_use block needs a `name`")
        return self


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
            yield Message("tool", ("Error: " if block.is_error else "") + result_text(block.content), call_id=block.id)
        if self._blocks("text") or not results:
            calls = (
                ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                for block in self._blocks("tool_use")
            )
            yield Message(self.role, self._text("text"), self._text("thinking"), tuple(calls))

    def omissions(self) -> Iterator[Notice]:
        yield from (_UNREAD for block in self.content if block.type not in _READ)
        yield from (LEFT_OUT for block in self.content if has_media(block.content))

    def _blocks(self, kind: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == kind]

    def _text(self, kind: str) -> str:
        return "\n".join(block.text for block in self._blocks(kind))
