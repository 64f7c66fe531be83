"""The body of a request for a response."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from llamaserve.api.body import Body, Items, ignored
from llamaserve.api.encoding import Json
from llamaserve.api.generation import ResponseFormat, SamplerFields
from llamaserve.api.responses.items import STATELESS, Item, ToolsItem, omissions, to_messages
from llamaserve.api.responses.tools import Toolbox, ToolDefinition, joined_name
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.notice import Notice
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


class ResponsesBody(SamplerFields):
    synonyms: ClassVar[Mapping[str, str]] = {**SamplerFields.synonyms, "max_output_tokens": "max_tokens"}
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "truncation": ("disabled",),
        **dict.fromkeys(["store", "background", "top_logprobs", "context_management"], ()),
    }

    model: str = Field("", description="A name from the model list. Empty means the default model.")
    input: Items[Item] = Field(min_length=1)
    instructions: str = ""
    stream: bool = False
    tools: Items[ToolDefinition] = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: Effort = Field(default_factory=Effort)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Items[str] = Field([])
    metadata: Json = Field({})
    reasoning_budget: int | None = Field(None, ge=0, description="The most tokens of thinking.")
    chat_template_kwargs: Json = Field({})
    loop_guard: bool | None = None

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
        return ChatRequest(
            **self.generation() | self._tools(),
            model=self.model or None,
            messages=(*system, *to_messages(self.input)),
            schema=self.text.format.wanted(),
            reasoning_effort=self.reasoning.effort,
            reasoning_budget=self.reasoning_budget,
            template_variables=self.chat_template_kwargs,
            loop_guard=self.loop_guard,
        )

    def notices(self) -> tuple[Notice, ...]:
        notices = (*super().notices(), *self.text.notices(), *self.toolbox.notices, *omissions(self.input))
        if "message.output_text.logprobs" in self.include:
            notices += (ignored("include", "logprobs come from /v1/chat/completions only"),)
        return notices

    def _tools(self) -> Json:
        fields: Json = {"tools": self.toolbox.tools, "parallel_calls": self.parallel_tool_calls}
        match self.tool_choice:
            case NamedTool(name=name, namespace=namespace):
                return fields | {"tool_choice": "required", "required_tool": joined_name(namespace, name)}
            case AllowedTools(mode=mode, tools=allowed):
                names = {joined_name(each.namespace, each.name) for each in allowed}
                kept = tuple(tool for tool in self.toolbox.tools if tool.name in names)
                if len(kept) < len(names):
                    raise InvalidRequest("`tool_choice` allows a tool that is not in `tools`.", "tool_choice")
                return fields | {"tools": kept, "tool_choice": mode}
            case choice:
                return fields | {"tool_choice": choice}
