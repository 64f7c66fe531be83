"""Responses' tools as plain functions: a namespace joins its tools' names, and a custom tool takes one string."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator
from pydantic_core import from_json

from llamaserve.api.fields.body import Body, Items, hosted_tool, ignored
from llamaserve.api.fields.messages import Function
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.requests import Tool

_CALLABLE = ("function", "custom")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(Body):
    syntax: str = ""
    definition: str = ""


class SingleTool(Function):
    harmless = ("defer_loading",)

    type: str = "function"
    name: str = ""
    format: InputFormat = Field(default_factory=InputFormat)

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.type in (*_CALLABLE, "namespace") and not self.name:
            raise ValueError("A tool needs a `name` beside its `type`")
        return self


class ToolDefinition(SingleTool):
    tools: Items[SingleTool] = Field([])  # of a namespace


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    custom: bool = False


class Toolbox:
    """A request's tools as the functions that the model sees, and the way back from their names to the client's."""

    def __init__(self, definitions: Sequence[ToolDefinition]) -> None:
        self.tools: dict[str, Tool] = {}  # by the name that the model sees
        self._client_tools: dict[str, ClientTool] = {}
        self.notices: dict[Notice, None] = {}  # an ordered set
        for index, namespace, preface, member in _flatten(definitions):
            if member.type in _CALLABLE:
                self._add(namespace, preface, member)
            elif len(self.notices) < 20:
                self.notices[hosted_tool(index, member.type)] = None

    def client_tool(self, name: str) -> ClientTool:
        return self._client_tools.get(name) or ClientTool(name)

    def _add(self, namespace: str, preface: str, member: SingleTool) -> None:
        """Adds a tool as a function. A later definition of the same tool replaces the earlier one."""
        name = joined_name(namespace, member.name)
        client_tool = ClientTool(member.name, namespace, custom=member.type == "custom")
        if self._client_tools.setdefault(name, client_tool) != client_tool:
            raise InvalidRequest(f"Two tools would have the name {name[:100]!r}. Rename one of them.", "tools")
        paragraphs = [preface, member.description]
        if member.format.definition:
            paragraphs.append(f"`input` follows this {member.format.syntax} grammar:\n{member.format.definition}")
            self.notices[ignored("format", "a custom tool's grammar is shown to the model, but not enforced")] = None
        description = "\n\n".join(filter(None, paragraphs))
        parameters = _ONE_STRING if client_tool.custom else member.parameters
        self.tools[name] = Tool(name, description, parameters, member.strict)


def _flatten(definitions: Sequence[ToolDefinition]) -> Iterator[tuple[int, str, str, SingleTool]]:
    """Yields each tool after its definition's index, and its namespace's name and description.

    Only a namespace's first tool gets the description.
    """
    for index, tool in enumerate(definitions):
        if tool.type != "namespace":
            yield index, "", "", tool
        for place, member in enumerate(tool.tools):
            yield index, tool.name, "" if place else tool.description, member


def joined_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def to_arguments(custom_input: str) -> str:
    return json.dumps({"input": custom_input}, ensure_ascii=False)


def to_custom_input(arguments: str) -> str:
    """Returns a custom tool's one string, or the arguments as they are if the model wrote something else."""
    try:
        parsed = from_json(arguments)
    except ValueError:
        return arguments
    match parsed:
        case {"input": str(text)}:
            return text
    return arguments
