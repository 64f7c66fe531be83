"""Splits a schema into branches: plain schemas of one type each, from which arguments get their grammar and types."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.requests import JsonSchema

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_COMBINING = ("$ref", "$defs", "allOf", "anyOf", "oneOf", "const")
_STEPS_PER_ARGUMENT = 20_000  # chosen by hand


class Budget:
    """Bounds the work on a schema: references and unions can make a small one ask for any amount."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            message = "A tool's schema is too large for a grammar, or is defined only by itself. Send a simpler one."
            raise LimitExceeded(message, "tools")


def json_type(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "null")


def field(schema: JsonSchema, keyword: str, kind: type[Any]) -> Any:
    """Returns a keyword's value, or an empty `kind` if the client left it out or sent another type."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def resolve_ref(reference: object, root: JsonSchema) -> object | None:
    """Returns what a `$ref` points to inside the root, or None."""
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
    """Yields plain schemas, each of a single `type`, whose union is the schema. A `$ref` to nowhere stays in them."""
    if isinstance(schema, dict) and schema.keys().isdisjoint(_COMBINING):  # the usual case, and far quicker
        budget.spend(1 + len(field(schema, "properties", dict)) + len(field(schema, "enum", list)))
        yield from _split_by_type(schema)
        return
    pending: list[tuple[JsonSchema, tuple[object, ...]]] = [({}, (schema,))]  # merged so far, and still to merge
    while pending:
        merged, parts = pending.pop()
        budget.spend(1 + len(merged) + len(parts) + sum(len(v) for v in merged.values() if isinstance(v, list | dict)))
        if not parts:
            yield from _split_by_type(merged)
        elif isinstance(parts[0], Mapping):
            node = dict(parts[0])
            more = parts[1:]
            found = resolve_ref(node.get("$ref"), root)
            if found is not None:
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
    """Returns the JSON types that a tool allows for one argument."""
    budget = Budget(_STEPS_PER_ARGUMENT)
    try:
        shapes = [field(shape, "properties", dict) for shape in branches(parameters, parameters, budget)]
        schemas = [properties[key] for properties in shapes if key in properties] or [True]
        return {branch["type"] for branch in branches({"anyOf": schemas}, parameters, budget)}
    except LimitExceeded:
        return set(_EVERY_TYPE)


def _merge(first: JsonSchema, second: JsonSchema) -> JsonSchema:
    """Returns a schema for what fits both. Of two patterns or formats it keeps the second; the final check has both."""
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
        merged["properties"] = {
            key: _all_of(_property_schema(first, key), _property_schema(second, key)) for key in keys
        }
    return merged


def _property_schema(schema: JsonSchema, key: str) -> object:
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return field(schema, "properties", dict).get(key, others)


def _all_of(one: object, other: object) -> object:
    if one is True:
        return other
    return one if other is True else {"allOf": [one, other]}


def _named_types(schema: JsonSchema) -> set[str]:
    named = {name for name in field(schema, "type", list) or [field(schema, "type", str)] if isinstance(name, str)}
    return named | {"integer"} if "number" in named else named


def _split_by_type(schema: JsonSchema) -> Iterator[JsonSchema]:
    """Yields a copy of a schema without unions for each type that it allows."""
    named = _named_types(schema)
    if named == {"none"}:
        return
    types = [name for name in (*_EVERY_TYPE, "integer") if name in named]
    values = schema.get("enum")
    if isinstance(values, list):
        for kind in types or (*_EVERY_TYPE, "integer"):
            of_kind = [value for value in values if json_type(value) == kind]
            if of_kind:
                yield {"type": kind, "enum": of_kind}
        return
    types = types or (["object"] if "properties" in schema else list(_EVERY_TYPE))
    yield from ({**schema, "type": name} for name in types if name != "integer" or "number" not in types)


def argument_names(parameters: JsonSchema) -> set[str]:
    try:
        shapes = list(branches(parameters, parameters, Budget(_STEPS_PER_ARGUMENT)))
    except LimitExceeded:
        shapes = [parameters]
    return {key for shape in shapes for key in field(shape, "properties", dict)}
