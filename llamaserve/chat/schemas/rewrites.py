"""Rewrites keywords that llguidance lacks as ones that it has, where the meaning stays the same."""

import json
from itertools import combinations, product

from llamaserve.chat.schemas.branches import Budget, branches, field, resolve_ref
from llamaserve.chat.schemas.compiler import matches_nothing
from llamaserve.chat.schemas.normal_form import Node
from llamaserve.chat.schemas.regexes import FORMAT_PATTERNS, as_terminal, is_too_long
from llamaserve.chat.schemas.validation import pattern_matches
from llamaserve.core.errors import LimitExceeded
from llamaserve.core.requests import JsonSchema

_COMPOSITION = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
_MAX_DEPENDENCIES = 3  # each doubles the grammar
_STEPS_PER_UNION = 20_000  # chosen by hand


def add_constraint(node: Node, schema: object) -> None:
    node["allOf"] = [*field(node, "allOf", list), schema]


def rewrite(node: Node, root: Node) -> None:
    """Rewrites one node in place."""
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if node.get("not") in ({}, True):
        del node["not"]
        add_constraint(node, False)
    for unevaluated, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
        if unevaluated in node and not _COMPOSITION & node.keys():
            node.setdefault(plain, node.pop(unevaluated))
    if field(node, "oneOf", list) and "anyOf" not in node and _are_disjoint(node["oneOf"], root):
        node["anyOf"] = node.pop("oneOf")
    _rewrite_dependencies(node)
    _rewrite_property_names(node, root)
    _inline_exhausted_patterns(node)


def _are_disjoint(options: list[object], root: Node) -> bool:
    """Returns whether types or a constant key tell the options apart. llguidance does not follow a `$ref` for that."""
    budget = Budget(_STEPS_PER_UNION)

    def constants(schema: object) -> set[str] | None:
        """Returns the values that a schema allows, or None if it does not list them."""
        found = list(branches(schema, root, budget))
        return {repr(value) for each in found for value in each["enum"]} if all("enum" in b for b in found) else None

    def differ(one: JsonSchema, other: JsonSchema) -> bool:
        budget.spend()
        if one["type"] != other["type"]:
            return {one["type"], other["type"]} != {"integer", "number"}
        shared = [key for key in field(one, "required", list) if key in field(other, "required", list)]
        first, second = field(one, "properties", dict), field(other, "properties", dict)
        pairs = [(one, other), *((first.get(key, True), second.get(key, True)) for key in shared)]
        values = (map(constants, pair) for pair in pairs)
        return any(a is not None and b is not None and a.isdisjoint(b) for a, b in values)

    try:
        shapes = [list(branches(option, root, budget)) for option in options]
        return all(differ(*pair) for some, others in combinations(shapes, 2) for pair in product(some, others))
    except (LimitExceeded, TypeError):  # the second from a schema that is not valid
        return False


def _rewrite_dependencies(node: Node) -> None:
    """Rewrites each dependency as a union: either its key is absent, or its schema holds."""
    needs = {key: {"required": keys} for key, keys in field(node, "dependentRequired", dict).items()}
    dependencies = [*needs.items(), *field(node, "dependentSchemas", dict).items()]
    if 0 < len(dependencies) <= _MAX_DEPENDENCIES:
        node.pop("dependentRequired", None)
        node.pop("dependentSchemas", None)
        for key, schema in dependencies:
            add_constraint(node, {"anyOf": [{"properties": {key: False}}, schema]})


def _rewrite_property_names(node: Node, root: Node) -> None:
    """Rewrites `propertyNames` as `patternProperties` or `properties`, on an object that has neither."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = resolve_ref(names["$ref"], root)
    if names is not True and not isinstance(names, dict):
        return
    limits = {} if names is True else {key: value for key, value in names.items() if value != "string" or key != "type"}
    values = node.get("additionalProperties", True)
    declared = {"properties", "patternProperties"} & node.keys()
    pattern = _name_pattern(limits)
    if not limits:
        del node["propertyNames"]
    elif not declared and pattern:
        node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        del node["propertyNames"]
    elif not declared and limits.keys() in ({"enum"}, {"const"}):
        keys = field(limits, "enum", list) or [limits.get("const")]
        node |= {"properties": {key: values for key in keys if isinstance(key, str)}, "additionalProperties": False}
        del node["propertyNames"]


def _name_pattern(limits: Node) -> str:
    """Returns a regex for the names that these keywords allow, or nothing if there is none."""
    if limits.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
    if limits.keys() == {"format"}:
        return FORMAT_PATTERNS.get(field(limits, "format", str), "")
    return str(field(limits, "pattern", str)) if limits.keys() <= {"pattern", "format"} else ""


def _inline_exhausted_patterns(node: Node) -> None:
    """Moves each of `patternProperties` that only declared keys can match into those keys' schemas.

    Otherwise the model could begin a key that it can't finish.
    """
    properties = field(node, "properties", dict)
    if not properties:
        return
    declared = " | ".join(json.dumps(key, ensure_ascii=False) for key in properties)
    for pattern, schema in field(node, "patternProperties", dict).items():
        if not is_too_long(pattern) and matches_nothing(f"{as_terminal(pattern)} & ~({declared})"):
            node["patternProperties"] = {key: each for key, each in node["patternProperties"].items() if key != pattern}
            node["properties"] = {
                key: {"allOf": [own, schema]} if pattern_matches(pattern, key) else own
                for key, own in node["properties"].items()
            }
