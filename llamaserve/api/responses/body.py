"""The body of a request for a response."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.api.fields.generation import ResponseFormat, TextBody, ThinkingFields
from llamaserve.api.fields.messages import allowed_tools
from llamaserve.api.responses.items import STATELESS, Item, ToolsItem, omissions, to_messages
from llamaserve.api.responses.tools import Toolbox, ToolDefinition, joined_name
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.requests import ChatRequest, Message


class NamedTool(Body):
    name: str
    namespace: str = ""


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class Effort(Body):
    effort: str | None = None


class TextOptions(Body):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"verbosity": ("medium",)}

    format: ResponseFormat = Field(default_factory=ResponseFormat)


class ResponsesBody(TextBody, ThinkingFields):
    synonyms: ClassVar[Mapping[str, str]] = {**TextBody.synonyms, "max_output_tokens": "max_tokens"}
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **TextBody.unsupported,
        "truncation": ("disabled",),
        **dict.fromkeys(["background", "context_management", "max_completion_tokens"], ()),
    }

    input: Items[Item] = Field(min_length=1)
    instructions: str = ""
    tools: Items[ToolDefinition] = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: Effort = Field(default_factory=Effort)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Items[str] = Field([])
    metadata: Json = Field({})

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _as_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @classmethod
    def parse(cls, data: Json) -> "ResponsesBody":
        for field in ("previous_response_id", "conversation", "prompt"):
            if data.get(field):
                raise InvalidRequest(f"`{field}` is not supported. {STATELESS}.", field)
        return super().parse(data)

    @cached_property
    def toolbox(self) -> Toolbox:
        added = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox([*self.tools, *added])

    def to_request(self) -> ChatRequest:
        system = [Message("system", self.instructions)] if self.instructions else []
        request = replace(
            self.generation().chat([*system, *to_messages(self.input)]),
            schema=self.text.format.wanted(),
            tools=self.toolbox.tools,
            parallel_calls=self.parallel_tool_calls,
        )
        return self.with_thinking(self._with_tool_choice(request), self.reasoning.effort)

    def notices(self) -> tuple[Notice, ...]:
        notices = (*super().notices(), *self.text.notices(), *self.toolbox.notices, *omissions(self.input))
        if "message.output_text.logprobs" in self.include:
            notices += (ignored("include", "logprobs come from /v1/chat/completions only"),)
        return notices

    def _with_tool_choice(self, request: ChatRequest) -> ChatRequest:
        match self.tool_choice:
            case NamedTool(name=name, namespace=namespace):
                return replace(request, tool_choice="required", required_tool=joined_name(namespace, name))
            case AllowedTools(mode=mode, tools=allowed):
                names = {joined_name(each.namespace, each.name) for each in allowed}
                return replace(request, tools=allowed_tools(request.tools, names), tool_choice=mode)
            case choice:
                return replace(request, tool_choice=choice)
