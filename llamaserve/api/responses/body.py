"""The body of a request for a response."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field, PrivateAttr, field_validator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.api.fields.generation import ResponseFormat, TextBody
from llamaserve.api.fields.messages import allowed_tools
from llamaserve.api.fields.thinking import ThinkingFields
from llamaserve.api.fields.tool_files import with_file_notice, without_tool_files
from llamaserve.api.responses.items import Item, ToolsItem, is_tool_result, omissions, to_messages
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


class TextOptions(Body):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"verbosity": ("medium",)}

    format: ResponseFormat = Field(default_factory=ResponseFormat)


class ResponsesBody(TextBody, ThinkingFields):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **TextBody.unsupported,
        **dict.fromkeys(["background", "context_management"], ()),
    }
    harmless: ClassVar[Collection[str]] = ("client_metadata",)

    _given: Json = PrivateAttr({})

    input: Items[Item] = Field([], json_schema_extra={"type": ["array", "string"]})
    previous_response_id: str = ""
    store: bool = True
    truncation: Literal["auto", "disabled"] | None = Field(
        None, description="`auto` drops the oldest turns if need be."
    )
    max_tool_calls: int | None = Field(None, ge=0)
    instructions: str = ""
    tools: Items[ToolDefinition] = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    include: Items[str] = Field([])
    metadata: Json = Field({})

    @field_validator("input", mode="before")
    @classmethod
    def _without_tool_files(cls, items: object) -> object:
        return without_tool_files(items, is_tool_result)

    @classmethod
    def parse(cls, data: Json) -> "ResponsesBody":
        for field in ("conversation", "prompt"):
            if data.get(field):
                message = f"`{field}` is not supported. Use `previous_response_id`, or send it all in `input`."
                raise InvalidRequest(message, field)
        items = data.get("input")
        data = data | {"input": [{"role": "user", "content": items}] if isinstance(items, str) else items or []}
        body = super().parse(data)
        if not (body.input or body.previous_response_id):
            raise InvalidRequest("`input` is empty. Give a text or a list of items.", "input")
        body._given = data
        return body

    @property
    def given(self) -> Json:
        """As the client wrote it, with `input` as a list."""
        return self._given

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
            most_calls=self.max_tool_calls if self.parallel_tool_calls else 1,
            trims=None if self.truncation is None else self.truncation == "auto",
        )
        request = replace(request, tool_choice="none") if self.max_tool_calls == 0 else self._with_tool_choice(request)
        return self.with_thinking(with_file_notice(request))

    def notices(self) -> tuple[Notice, ...]:
        notices = (*super().notices(), *self.toolbox.notices, *omissions(self.input))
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
