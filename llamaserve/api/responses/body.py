"""The body of a request for a response."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, PrivateAttr

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.api.fields.content import add_file_notice, stand_ins_after_results
from llamaserve.api.fields.generation import ResponseFormat, TextBody
from llamaserve.api.fields.messages import allowed_tools
from llamaserve.api.fields.thinking import ThinkingFields
from llamaserve.api.responses.items import Item, OtherItem, ToolsItem, is_tool_result, to_messages
from llamaserve.api.responses.tools import Toolbox, ToolDefinition, joined_name
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.requests import ChatRequest, Message

_SKIPPED = Notice(
    "ignored_content", "An input item was left out: this server reads messages, reasoning and tool calls."
)
_Input = Annotated[Items[Item], stand_ins_after_results(is_tool_result)]


class NamedTool(Body):
    name: str
    namespace: str = ""


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class TextOptions(Body):
    unsupported = {"verbosity": ("medium",)}

    format: ResponseFormat = Field(default_factory=ResponseFormat)


class ResponsesBody(TextBody, ThinkingFields):
    unsupported = {
        **TextBody.unsupported,
        **dict.fromkeys(["background", "context_management"], ()),
    }
    harmless = ("client_metadata",)

    _raw_json: Json = PrivateAttr({})

    input: _Input = Field([], json_schema_extra={"type": ["array", "string"]})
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

    @classmethod
    def parse(cls, data: Json) -> "ResponsesBody":
        for field in ("conversation", "prompt"):
            if data.get(field):
                message = f"`{field}` is not supported. Use `previous_response_id`, or send it all in `input`."
                raise InvalidRequest(message, field)
        items = data.get("input")
        data = data | {"input": [{"role": "user", "content": items}] if isinstance(items, str) else (items or [])}
        body = super().parse(data)
        if not (body.input or body.previous_response_id):
            raise InvalidRequest("`input` is empty. Give a text or a list of items.", "input")
        body._raw_json = data
        return body

    @property
    def raw_json(self) -> Json:
        """Returns the body as the client wrote it, with `input` as a list."""
        return self._raw_json

    @cached_property
    def toolbox(self) -> Toolbox:
        added = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox([*self.tools, *added])

    def to_request(self) -> ChatRequest:
        system = [Message("system", self.instructions)] if self.instructions else []
        request = replace(
            self.generation().chat([*system, *to_messages(self.input)]),
            schema=self.text.format.to_schema(),
            tools=tuple(self.toolbox.tools.values()),
            most_calls=self.max_tool_calls if self.parallel_tool_calls else 1,
            trims=None if self.truncation is None else self.truncation == "auto",
        )
        request = replace(request, tool_choice="none") if self.max_tool_calls == 0 else self._apply_tool_choice(request)
        return self.apply_thinking(add_file_notice(request))

    def notices(self) -> tuple[Notice, ...]:
        notices = (*super().notices(), *self.toolbox.notices)
        if any(isinstance(item, OtherItem) for item in self.input):
            notices += (_SKIPPED,)
        if "message.output_text.logprobs" in self.include:
            notices += (ignored("include", "logprobs come from /v1/chat/completions only"),)
        return notices

    def _apply_tool_choice(self, request: ChatRequest) -> ChatRequest:
        match self.tool_choice:
            case NamedTool(name=name, namespace=namespace):
                return replace(request, tool_choice="required", required_tool=joined_name(namespace, name))
            case AllowedTools(mode=mode, tools=allowed):
                names = {joined_name(each.namespace, each.name) for each in allowed}
                return replace(request, tools=allowed_tools(request.tools, names), tool_choice=mode)
            case choice:
                return replace(request, tool_choice=choice)
