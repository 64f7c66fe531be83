"""Many templates write a tool's schema in a notation of their own. What that loses goes into the description."""

import json
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

from llamaserve.chat.schemas.branches import field
from llamaserve.core.requests import Tool

_WITNESS = "InnerKey"
_TEXT = {"type": "string", "description": "A text."}
_INNER = {"type": "object", "description": "A record.", "properties": {_WITNESS: _TEXT}, "required": [_WITNESS]}
_NAMES_OF_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "title", "default")
# For each thing that a schema may have, the parameters of a tool in which only that shows the witness.
_SAMPLES: dict[str, dict[str, Any]] = {
    **{f"name {name}": {"properties": {name: _TEXT | {"description": _WITNESS}}} for name in _NAMES_OF_KEYWORDS},
    **{union: {"properties": {"a": {union: [_INNER]}}} for union in ("anyOf", "oneOf", "allOf")},
    "$ref": {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": _INNER}},
    "properties": {"properties": {"a": _INNER}},
    "const": {"properties": {"a": _TEXT | {"const": _WITNESS}}},
}


def find_hidden(render: Callable[[Tool], str], tool: Tool) -> frozenset[str]:
    """What a template leaves out of a schema."""
    return frozenset(
        feature
        for feature, sample in _SAMPLES.items()
        if _WITNESS not in render(replace(tool, parameters={"type": "object", "required": [], **sample}))
    )


def with_hidden_described(tool: Tool, hidden: Set[str]) -> Tool:
    properties = field(tool.parameters, "properties", dict)
    lost = {key: each for key, each in properties.items() if hidden & {f"name {key}", *_features(each)}}
    beside = {key: each for key, each in tool.parameters.items() if key in hidden and key != "properties"}
    if not (lost or beside):
        return tool
    definitions = {key: each for key, each in tool.parameters.items() if key in ("$defs", "definitions")}
    return _described(tool, {"properties": lost, **beside, **definitions})


def flattened(tool: Tool) -> Tool:
    """For a tool that a template fails on: its parameters with only a type and a description each."""

    def plain(schema: object) -> dict[str, str]:
        given = schema if isinstance(schema, Mapping) else {}
        kind = field(given, "type", str)
        kind = kind if kind in ("integer", "number", "boolean") else "string"
        return {"type": kind, "description": field(given, "description", str)}

    properties = {key: plain(each) for key, each in field(tool.parameters, "properties", dict).items()}
    required = [key for key in field(tool.parameters, "required", list) if isinstance(key, str)]
    described = _described(tool, tool.parameters)
    return replace(described, parameters={"type": "object", "properties": properties, "required": required})


def _described(tool: Tool, schema: Mapping[str, Any]) -> Tool:
    note = f"Follow this JSON schema for its parameters: {json.dumps(schema, ensure_ascii=False)}"
    return replace(tool, description=f"{tool.description} {note}".lstrip())


def _features(schema: object) -> Iterator[str]:
    if isinstance(schema, Mapping):
        yield from schema.keys() & _SAMPLES.keys()
        properties = field(schema, "properties", dict)
        yield from (f"name {key}" for key in properties)
        for child in (*properties.values(), schema.get("items")):
            yield from _features(child)
