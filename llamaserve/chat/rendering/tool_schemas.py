"""Many templates write a tool's schema in a notation of their own. What that loses goes into the description."""

import json
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

from llamaserve.chat.schemas.branches import field
from llamaserve.core.requests import Tool

_PROBE_WORD = "InnerKey"
_TEXT = {"type": "string", "description": "A text."}
_INNER = {"type": "object", "description": "A record.", "properties": {_PROBE_WORD: _TEXT}, "required": [_PROBE_WORD]}
_NAMES_OF_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "title", "default")
# For each feature of a schema, the parameters of a tool in which only that feature holds the probe word.
_SAMPLES: dict[str, dict[str, Any]] = {
    **{f"name {name}": {"properties": {name: _TEXT | {"description": _PROBE_WORD}}} for name in _NAMES_OF_KEYWORDS},
    **{union: {"properties": {"a": {union: [_INNER]}}} for union in ("anyOf", "oneOf", "allOf")},
    "$ref": {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": _INNER}},
    "properties": {"properties": {"a": _INNER}},
    "const": {"properties": {"a": _TEXT | {"const": _PROBE_WORD}}},
}


def find_omitted_features(render: Callable[[Tool], str], tool: Tool) -> frozenset[str]:
    """Returns the features of a schema that the template leaves out of the prompt, as keys of `_SAMPLES`."""
    return frozenset(
        feature
        for feature, sample in _SAMPLES.items()
        if _PROBE_WORD not in render(replace(tool, parameters={"type": "object", "required": [], **sample}))
    )


def describe_omitted(tool: Tool, omitted: Set[str]) -> Tool:
    """Returns the tool with the parts of its schema that the template would omit added to its description."""
    properties = field(tool.parameters, "properties", dict)
    lost = {key: each for key, each in properties.items() if omitted & {f"name {key}", *_features(each)}}
    lost_at_root = {key: each for key, each in tool.parameters.items() if key in omitted and key != "properties"}
    if not (lost or lost_at_root):
        return tool
    definitions = {key: each for key, each in tool.parameters.items() if key in ("$defs", "definitions")}
    return _add_schema_to_description(tool, {"properties": lost, **lost_at_root, **definitions})


def flatten_tool(tool: Tool) -> Tool:
    """Simplifies a tool that a template fails on. Each parameter keeps only a plain type and its description."""

    def plain(schema: object) -> dict[str, str]:
        given = schema if isinstance(schema, Mapping) else {}
        kind = field(given, "type", str)
        kind = kind if kind in ("integer", "number", "boolean") else "string"
        return {"type": kind, "description": field(given, "description", str)}

    properties = {key: plain(each) for key, each in field(tool.parameters, "properties", dict).items()}
    required = [key for key in field(tool.parameters, "required", list) if isinstance(key, str)]
    described = _add_schema_to_description(tool, tool.parameters)
    return replace(described, parameters={"type": "object", "properties": properties, "required": required})


def _add_schema_to_description(tool: Tool, schema: Mapping[str, Any]) -> Tool:
    note = f"Follow this JSON schema for its parameters: {json.dumps(schema, ensure_ascii=False)}"
    return replace(tool, description=f"{tool.description} {note}".lstrip())


def _features(schema: object) -> Iterator[str]:
    """Yields the keys of `_SAMPLES` that a schema uses, at any depth."""
    if isinstance(schema, Mapping):
        yield from schema.keys() & _SAMPLES.keys()
        properties = field(schema, "properties", dict)
        yield from (f"name {key}" for key in properties)
        for child in (*properties.values(), schema.get("items")):
            yield from _features(child)
