"""The body of a request for a message."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from llamaserve.api.anthropic.conversation import Turn, has_tool_result
from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.api.fields.content import Part, pieces_of, with_content
from llamaserve.api.fields.generation import ResponseFormat, TextBody
from llamaserve.api.fields.thinking import ThinkingFields
from llamaserve.api.fields.tool_files import with_file_notice, without_tool_files
from llamaserve.core.events import Notice
from llamaserve.core.requests import ChatRequest, Message, Tool


class ToolDefinition(Body):
    harmless: ClassVar[Collection[str]] = ("defer_loading", "eager_input_streaming")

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
    def _names_its_tool(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("A choice of type `tool` needs a `name`")
        return self


class OutputConfig(Body):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesBody(TextBody, ThinkingFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **TextBody.unsupported,
        "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        **dict.fromkeys(["container", "mcp_servers"], ()),
    }

    messages: Items[Turn] = Field(min_length=1)
    system: str | Items[Part] = ""
    tools: Items[ToolDefinition] = Field([])
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat = Field(default_factory=ResponseFormat)

    @field_validator("messages", mode="before")
    @classmethod
    def _without_tool_files(cls, turns: object) -> object:
        return without_tool_files(turns, has_tool_result)

    def to_request(self) -> ChatRequest:
        messages = [message for turn in self.messages for message in turn.to_messages()]
        last, choice = messages[-1], self.tool_choice
        request = replace(
            self.generation().chat([*self._system(), *messages]),
            continue_last=last.role == "assistant" and not last.calls,
            schema=(self.output_config.format or self.output_format).wanted(),
            tools=tuple(
                Tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
                if tool.type == "custom"
            ),
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            required_tool=choice.name if choice.type == "tool" else None,
            most_calls=1 if choice.disable_parallel_tool_use else None,
        )
        return self.with_thinking(with_file_notice(request), self.output_config.effort)

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices() + tuple(dict.fromkeys(each for turn in self.messages for each in turn.omissions()))
        if hosted := [f"tools[{index}]" for index, tool in enumerate(self.tools) if tool.type != "custom"]:
            notices += (ignored(", ".join(hosted[:20]), "Anthropic's own tools are not supported"),)
        return notices

    def streams_progress(self) -> bool:
        return False

    def _system(self) -> list[Message]:
        message = with_content(Message("system"), pieces_of(self.system))
        return [message] if message.content else []
