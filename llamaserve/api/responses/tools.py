"""Responses' tools as plain functions: a namespace joins its tools' names, and a custom tool takes one string."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items, ignored
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.requests import Tool

_CALLABLE = ("function", "custom")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Body):
    syntax: str = ""
    definition: str = ""


class Member(Body):
    harmless: ClassVar[Collection[str]] = ("defer_loading",)

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: Json = Field({"type": "object", "properties": {}})
    strict: bool = False
    format: InputFormat = Field(default_factory=InputFormat)

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.type in (*_CALLABLE, "namespace") and not self.name:
            raise ValueError("A tool needs a `name` beside its `type`")
        return self


class ToolDefinition(Member):
    tools: Items[Member] = Field([])  # of a namespace


@dataclass(frozen=True)
class Origin:
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False


class Toolbox:
    def __init__(self, definitions: Sequence[ToolDefinition]) -> None:
        self._tools: dict[str, Tool] = {}
        self._origins: dict[str, Origin] = {}
        self._notices: dict[Notice, None] = {}
        for namespace, preface, member in _members(definitions):
            if member.type in _CALLABLE:
                self._add(namespace, preface, member)
            else:
                self._notices[ignored("tools", "only function, custom and namespace tools are supported")] = None

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(self._tools.values())

    @property
    def notices(self) -> tuple[Notice, ...]:
        return tuple(self._notices)

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def _add(self, namespace: str, preface: str, member: Member) -> None:
        """A later definition of the same tool replaces the earlier one."""
        name = joined_name(namespace, member.name)
        origin = Origin(member.name, namespace, custom=member.type == "custom")
        if self._origins.setdefault(name, origin) != origin:
            raise InvalidRequest(f"Two tools would have the name {name[:100]!r}. Rename one of them.", "tools")
        paragraphs = [preface, member.description]
        if grammar := member.format.definition:
            paragraphs.append(f"`input` follows this {member.format.syntax} grammar:\n{grammar}")
            self._notices[ignored("format", "a custom tool's grammar is shown to the model, but not enforced")] = None
        description = "\n\n".join(filter(None, paragraphs))
        self._tools[name] = Tool(name, description, _ONE_STRING if origin.custom else member.parameters, member.strict)


def _members(definitions: Sequence[ToolDefinition]) -> Iterator[tuple[str, str, Member]]:
    """Each tool with its namespace's name. The namespace's description goes with its first tool."""
    for tool in definitions:
        if tool.type != "namespace":
            yield "", "", tool
        for index, member in enumerate(tool.tools):
            yield tool.name, "" if index else tool.description, member


def joined_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def to_arguments(custom_input: str) -> str:
    return json.dumps({"input": custom_input}, ensure_ascii=False)


def to_custom_input(arguments: str) -> str:
    """The one string, or the arguments as they are if the model wrote something else."""
    try:
        parsed = from_json(arguments)
    except ValueError:
        return arguments
    match parsed:
        case {"input": str(text)}:
            return text
    return arguments
