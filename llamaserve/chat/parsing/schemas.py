"""Just enough of JSON Schema to type and constrain arguments that a format does not write as JSON."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.requests import JsonSchema

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_STEPS_AN_ARGUMENT = 20_000


class Budget:
    """Bounds the work on a schema: references and unions can make a small one ask for any amount."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            message = "A tool's schema is too large for a grammar, or is defined only by itself. Send a simpler one."
            raise LimitExceeded(message, "tools")


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def field(schema: JsonSchema, keyword: str, kind: type[Any]) -> Any:
    """A keyword's value, or an empty one where the client left it out or sent something else."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def target(reference: object, root: JsonSchema) -> object | None:
    """What a `$ref` points to inside the root."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: object = root
    for part in unquote(reference).split("/")[1:]:
        if isinstance(node, list) and re.fullmatch("[0-9]{1,9}", part) and int(part) < len(node):
            node = node[int(part)]
        else:
            node = node.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def branches(schema: object, root: JsonSchema, budget: Budget) -> Iterator[JsonSchema]:
    """The schema as a union of plain ones, each with a single `type`. A `$ref` that leads nowhere stays in them."""
    pending: list[tuple[JsonSchema, tuple[object, ...]]] = [({}, (schema,))]  # merged so far, and still to merge
    while pending:
        merged, parts = pending.pop()
        budget.spend(1 + len(merged) + len(parts) + sum(len(v) for v in merged.values() if isinstance(v, list | dict)))
        if not parts:
            yield from _by_type(merged)
        elif isinstance(parts[0], Mapping):
            node, more = dict(parts[0]), parts[1:]
            if (found := target(node.get("$ref"), root)) is not None:
                more += (found,)
                del node["$ref"]
            more += tuple(field(node, "allOf", list))
            options = field(node, "anyOf", list) or field(node, "oneOf", list) or [True]
            budget.spend(len(options) * (1 + len(more)))
            merged = _merge(merged, node)
            pending += [(merged, (option, *more)) for option in reversed(options)]
        elif parts[0] is not False:
            pending.append((merged, parts[1:]))


def argument_types(parameters: JsonSchema, key: str) -> set[str]:
    """The JSON types that a tool allows for one argument."""
    budget = Budget(_STEPS_AN_ARGUMENT)
    try:
        shapes = [field(shape, "properties", dict) for shape in branches(parameters, parameters, budget)]
        schemas = [properties[key] for properties in shapes if key in properties] or [True]
        return {branch["type"] for branch in branches({"anyOf": schemas}, parameters, budget)}
    except LimitExceeded:
        return set(_EVERY_TYPE)


def _merge(first: JsonSchema, second: JsonSchema) -> JsonSchema:
    merged = {key: value for key, value in {**first, **second}.items() if key not in ("allOf", "anyOf", "oneOf")}
    if "properties" in first:
        merged["properties"] = field(first, "properties", dict) | field(second, "properties", dict)
    if "required" in first:
        merged["required"] = field(first, "required", list) + field(second, "required", list)
    return merged


def _by_type(schema: JsonSchema) -> Iterator[JsonSchema]:
    if values := [schema["const"]] if "const" in schema else field(schema, "enum", list):
        yield from ({"type": type_of(value), "const": value} for value in values)
        return
    named = field(schema, "type", list) or [field(schema, "type", str)]
    types = [name for name in (*_EVERY_TYPE, "integer") if name in named]
    yield from ({**schema, "type": name} for name in types or (["object"] if "properties" in schema else _EVERY_TYPE))
