"""As much of a schema as a grammar can enforce, and the names of the rest."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass

import regex

from llamaserve.chat.schemas.branches import field, target
from llamaserve.chat.schemas.compiler import compiles, matches_nothing
from llamaserve.chat.schemas.normal_form import BY_TYPE, InvalidSchema, Node, normal_form, with_subschemas
from llamaserve.chat.schemas.patterns import as_terminal, is_too_long, without_assertions
from llamaserve.chat.schemas.validation import check_schema, found_in
from llamaserve.core.requests import JsonSchema

_NEVER = {"uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else", "propertyNames"}
_NEVER |= {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
_COMPOSITION = {"allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas"}
# When keywords compile alone but not together, these are given up, in this order.
_LAST_RESORTS = (
    *("oneOf", "minProperties", "maxProperties", "multipleOf", "format", "patternProperties", "pattern", "allOf"),
    *("minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
    *("required", "$ref", "anyOf", "const", "enum", "prefixItems", "items", "properties", "$defs", "type"),
)
_MOST_DEPENDENCIES = 3  # each doubles the grammar


@dataclass(frozen=True)
class Enforceable:
    schema: Node
    unenforced: frozenset[str]  # keywords


def enforceable(schema: JsonSchema) -> Enforceable:
    """Raises InvalidSchema, but not for a flaw that leaves the schema's meaning clear enough to compile."""
    normal, unenforced = normal_form(schema)
    result = _changed(Enforceable(normal, unenforced), lambda node: _rewritten(node, normal))
    result = _changed(result, _implemented)
    if not compiles(result.schema):
        check_schema(normal)
        result = _changed(result, _that_compiles_alone)
    given_up: list[str] = []
    for keyword in _LAST_RESORTS:
        if compiles(_without(result, given_up).schema):
            break
        given_up += [keyword] * (keyword in _without(result, [keyword]).unenforced)
    for keyword in given_up[:-1]:  # the last was surely needed
        if compiles(_without(result, others := [each for each in given_up if each != keyword]).schema):
            given_up = others
    return _without(result, given_up)


def _changed(whole: Enforceable, change: Callable[[Node], Collection[str]]) -> Enforceable:
    """`change` edits a copy of one node, and returns the keywords that it gave up."""
    unenforced = set(whole.unenforced)

    def visit(node: object) -> object:
        if not isinstance(node, dict):
            return node
        unenforced.update(change(node := dict(node)))
        return with_subschemas(node, visit)

    schema = visit(whole.schema)
    assert isinstance(schema, dict)
    return Enforceable(schema, frozenset(unenforced))


def _drop(node: Node, keywords: Collection[str]) -> set[str]:
    dropped = node.keys() & keywords
    if "oneOf" in dropped:
        _also(node, {"anyOf": node["oneOf"]})
    if "patternProperties" in dropped:
        node.pop("additionalProperties", None)  # or it would apply to their keys
    for keyword in dropped:
        del node[keyword]
    return dropped


def _without(whole: Enforceable, keywords: Collection[str]) -> Enforceable:
    return _changed(whole, lambda node: _drop(node, keywords)) if keywords else whole


def _implemented(node: Node) -> set[str]:
    unenforced = _drop(node, _NEVER)
    if any(map(is_too_long, field(node, "patternProperties", dict))):
        unenforced |= _drop(node, ["patternProperties"])
    if is_too_long(pattern := field(node, "pattern", str)):
        unenforced |= _drop(node, ["pattern"])
    elif pattern != (simpler := without_assertions(pattern)):
        node["pattern"] = simpler
        unenforced.add("pattern")
    return unenforced


def _that_compiles_alone(node: Node) -> set[str]:
    failing = [
        keyword
        for kind in ("string", "number")
        for keyword in BY_TYPE[kind] & node.keys()
        if not compiles({"type": kind, keyword: node[keyword]})
    ]
    if "pattern" in failing:
        try:
            regex.compile(node["pattern"])
        except regex.error as error:
            if "escape" not in str(error):  # JavaScript has a few that Python lacks
                raise InvalidSchema(f"the `pattern` {node['pattern']!r:.100} is malformed: {error}") from None
    return _drop(node, failing)


def _also(node: Node, schema: object) -> None:
    node["allOf"] = [*field(node, "allOf", list), schema]


def _rewritten(node: Node, root: Node) -> tuple[()]:
    """Says in keywords that llguidance has what the node says in others."""
    if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if node.get("not") in ({}, True):
        del node["not"]
        _also(node, False)
    for unevaluated, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", "items")):
        if unevaluated in node and not _COMPOSITION & node.keys():
            node.setdefault(plain, node.pop(unevaluated))
    _rewrite_dependencies(node)
    _rewrite_names(node, root)
    _fold_spent_patterns(node)
    return ()


def _rewrite_dependencies(node: Node) -> None:
    needs = {key: {"required": keys} for key, keys in field(node, "dependentRequired", dict).items()}
    if 0 < len(dependencies := [*needs.items(), *field(node, "dependentSchemas", dict).items()]) <= _MOST_DEPENDENCIES:
        _drop(node, ["dependentRequired", "dependentSchemas"])
        for key, schema in dependencies:
            _also(node, {"anyOf": [{"properties": {key: False}}, schema]})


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
    elif not declared and (patterns := _name_pattern(limits)):
        node |= {"patternProperties": {patterns: values}, "additionalProperties": False}
        del node["propertyNames"]
    elif not declared and limits.keys() in ({"enum"}, {"const"}):
        keys = field(limits, "enum", list) or [limits.get("const")]
        node |= {"properties": {key: values for key in keys if isinstance(key, str)}, "additionalProperties": False}
        del node["propertyNames"]


def _name_pattern(limits: Node) -> str:
    if limits.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
    return str(field(limits, "pattern", str)) if len(limits) == 1 else ""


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
