"""A schema as a union of plain ones, from which a call's arguments get their grammar and their types."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.requests import JsonSchema

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_COMBINING = ("$ref", "$defs", "allOf", "anyOf", "oneOf", "const")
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
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "null")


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
    if isinstance(schema, dict) and schema.keys().isdisjoint(_COMBINING):  # the usual case, and far quicker
        budget.spend(1 + len(field(schema, "properties", dict)) + len(field(schema, "enum", list)))
        yield from _by_type(schema)
        return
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
            if "anyOf" in node and "oneOf" in node:
                more += ({"anyOf": node["oneOf"]},)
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
    """What fits both. Of two patterns or formats the second stands, and the check of the finished value has both."""
    second = {key: value for key, value in second.items() if key not in ("allOf", "anyOf", "oneOf", "$defs")}
    if "const" in second:
        second["enum"] = [second.pop("const")]
    merged = {**first, **second}
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if key == "type":
            merged[key] = sorted(_named_types(first) & _named_types(second)) or ["none"]
        elif key in ("items", "additionalProperties"):
            merged[key] = {"allOf": [one, other]}
        elif isinstance(one, list) and isinstance(other, list) and key in ("required", "enum"):
            merged[key] = one + other if key == "required" else [value for value in one if value in other]
        elif isinstance(one, int | float) and isinstance(other, int | float) and key != "multipleOf":
            merged[key] = max(one, other) if "min" in key.lower() else min(one, other)
    if first and "properties" in merged:
        keys = field(first, "properties", dict) | field(second, "properties", dict)
        merged["properties"] = {key: _both(_property(first, key), _property(second, key)) for key in keys}
    return merged


def _property(schema: JsonSchema, key: str) -> object:
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return field(schema, "properties", dict).get(key, others)


def _both(one: object, other: object) -> object:
    return other if one is True else one if other is True else {"allOf": [one, other]}


def _named_types(schema: JsonSchema) -> set[str]:
    named = {name for name in field(schema, "type", list) or [field(schema, "type", str)] if isinstance(name, str)}
    return named | {"integer"} if "number" in named else named


def _by_type(schema: JsonSchema) -> Iterator[JsonSchema]:
    named = _named_types(schema)
    if named == {"none"}:
        return
    types = [name for name in (*_EVERY_TYPE, "integer") if name in named]
    if isinstance(values := schema.get("enum"), list):
        for kind in types or (*_EVERY_TYPE, "integer"):
            if of_kind := [value for value in values if type_of(value) == kind]:
                yield {"type": kind, "enum": of_kind}
        return
    types = types or (["object"] if "properties" in schema else list(_EVERY_TYPE))
    yield from ({**schema, "type": name} for name in types if name != "integer" or "number" not in types)


def argument_names(parameters: JsonSchema) -> set[str]:
    try:
        shapes = list(branches(parameters, parameters, Budget(_STEPS_AN_ARGUMENT)))
    except LimitExceeded:
        shapes = [parameters]
    return {key for shape in shapes for key in field(shape, "properties", dict)}
