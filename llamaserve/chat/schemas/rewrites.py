"""Says in keywords that llguidance has what a schema says in others."""

import json
from itertools import combinations, product

from llamaserve.chat.schemas.branches import Budget, branches, field, target
from llamaserve.chat.schemas.compiler import matches_nothing
from llamaserve.chat.schemas.normal_form import Node
from llamaserve.chat.schemas.patterns import FORMAT_PATTERNS, as_terminal, is_too_long
from llamaserve.chat.schemas.validation import found_in
from llamaserve.core.errors import LimitExceeded
from llamaserve.core.requests import JsonSchema

_COMPOSITION = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
_MOST_DEPENDENCIES = 3  # each doubles the grammar
_STEPS_A_UNION = 20_000


def also(node: Node, schema: object) -> None:
    node["allOf"] = [*field(node, "allOf", list), schema]


def rewrite(node: Node, root: Node) -> tuple[()]:
    """Edits one node, and gives nothing up."""
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if node.get("not") in ({}, True):
        del node["not"]
        also(node, False)
    for unevaluated, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
        if unevaluated in node and not _COMPOSITION & node.keys():
            node.setdefault(plain, node.pop(unevaluated))
    if field(node, "oneOf", list) and "anyOf" not in node and _are_disjoint(node["oneOf"], root):
        node["anyOf"] = node.pop("oneOf")
    _rewrite_dependencies(node)
    _rewrite_names(node, root)
    _fold_spent_patterns(node)
    return ()


def _are_disjoint(options: list[object], root: Node) -> bool:
    """Whether types or a tag tell them apart. llguidance does not look behind a `$ref` for that."""
    budget = Budget(_STEPS_A_UNION)

    def constants(schema: object) -> set[str] | None:
        found = list(branches(schema, root, budget))
        return {repr(value) for each in found for value in each["enum"]} if all("enum" in b for b in found) else None

    def differ(one: JsonSchema, other: JsonSchema) -> bool:
        budget.spend()
        if one["type"] != other["type"]:
            return {one["type"], other["type"]} != {"integer", "number"}
        shared = [key for key in field(one, "required", list) if key in field(other, "required", list)]
        tags = [[field(each, "properties", dict).get(key, True) for each in (one, other)] for key in shared]
        return any(
            a is not None and b is not None and not a & b
            for a, b in (map(constants, pair) for pair in [[one, other], *tags])
        )

    try:
        shapes = [list(branches(option, root, budget)) for option in options]
        return all(differ(*pair) for some, others in combinations(shapes, 2) for pair in product(some, others))
    except (LimitExceeded, TypeError):  # the second from a schema that is not valid
        return False


def _rewrite_dependencies(node: Node) -> None:
    needs = {key: {"required": keys} for key, keys in field(node, "dependentRequired", dict).items()}
    if 0 < len(dependencies := [*needs.items(), *field(node, "dependentSchemas", dict).items()]) <= _MOST_DEPENDENCIES:
        node.pop("dependentRequired", None)
        node.pop("dependentSchemas", None)
        for key, schema in dependencies:
            also(node, {"anyOf": [{"properties": {key: False}}, schema]})


def _rewrite_names(node: Node, root: Node) -> None:
    names = node.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = target(names["$ref"], root)
    if names is not True and not isinstance(names, dict):
        return
    limits = {} if names is True else {key: value for key, value in names.items() if value != "string" or key != "type"}
    values, declared = node.get("additionalProperties", True), {"properties", "patternProperties"} & node.keys()
    if not limits:
        del node["propertyNames"]
    elif not declared and (pattern := _name_pattern(limits)):
        node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        del node["propertyNames"]
    elif not declared and limits.keys() in ({"enum"}, {"const"}):
        keys = field(limits, "enum", list) or [limits.get("const")]
        node |= {"properties": {key: values for key in keys if isinstance(key, str)}, "additionalProperties": False}
        del node["propertyNames"]


def _name_pattern(limits: Node) -> str:
    if limits.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
    if limits.keys() == {"format"}:
        return FORMAT_PATTERNS.get(field(limits, "format", str), "")
    return str(field(limits, "pattern", str)) if limits.keys() <= {"pattern", "format"} else ""


def _fold_spent_patterns(node: Node) -> None:
    """A pattern that only declared keys match would let the model begin a key that it can't finish."""
    patterns, properties = field(node, "patternProperties", dict), field(node, "properties", dict)
    declared = " | ".join(json.dumps(key, ensure_ascii=False) for key in properties)
    for pattern, schema in patterns.items() if properties else ():
        if not is_too_long(pattern) and matches_nothing(f"{as_terminal(pattern)} & ~({declared})"):
            node["patternProperties"] = {key: each for key, each in node["patternProperties"].items() if key != pattern}
            node["properties"] = {
                key: {"allOf": [own, schema]} if found_in(pattern, key) else own
                for key, own in node["properties"].items()
            }
