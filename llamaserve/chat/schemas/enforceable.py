"""As much of a schema as a grammar can enforce, and the names of the rest."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import regex

from llamaserve.chat.schemas.branches import field
from llamaserve.chat.schemas.compiler import compiles
from llamaserve.chat.schemas.normal_form import BY_TYPE, InvalidSchema, Node, normal_form, with_subschemas
from llamaserve.chat.schemas.patterns import is_too_long, without_assertions
from llamaserve.chat.schemas.rewrites import also, rewrite
from llamaserve.chat.schemas.validation import check_schema
from llamaserve.core.requests import JsonSchema

_PLAIN = {"type", "properties", "required", "additionalProperties", "items", "enum", "anyOf"}
_TYPES = (*BY_TYPE, "boolean", "null")
_NEVER = {"uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else", "propertyNames"}
_NEVER |= {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
# When keywords compile alone but not together, these are given up, in this order.
_LAST_RESORTS = (
    *("oneOf", "minProperties", "maxProperties", "multipleOf", "format", "patternProperties", "pattern", "allOf"),
    *("minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
    *("required", "$ref", "anyOf", "const", "enum", "prefixItems", "items", "properties", "$defs", "type"),
)


@dataclass(frozen=True)
class Enforceable:
    schema: Node
    unenforced: frozenset[str]  # keywords


def enforceable(schema: JsonSchema) -> Enforceable:
    """Raises InvalidSchema, but not for a flaw that leaves the schema's meaning clear enough to compile."""
    normal, unenforced = normal_form(schema)
    result = _changed(Enforceable(normal, unenforced), lambda node: rewrite(node, normal))
    result = _changed(result, _implemented)
    if _is_plain(result.schema) or compiles(result.schema):
        return result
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


def _is_plain(node: object) -> bool:
    """Valid, and with nothing in it that could fail to compile. Most tools are, and asking takes a millisecond each."""
    if not isinstance(node, dict) or not node.keys() <= _PLAIN or node.get("type", "null") not in _TYPES:
        return node is True
    properties, required, options = node.get("properties", {}), node.get("required", []), node.get("anyOf", [True])
    names, others = node.get("enum", [""]), node.get("additionalProperties", True)
    if not (isinstance(properties, dict) and all(isinstance(each, list) for each in (required, options, names))):
        return False
    if ("anyOf" in node and len(node) > 1) or ("enum" in node and node.get("type") != "string"):
        return False
    inside = *properties.values(), *options, node.get("items", True), True if others is False else others
    are_texts = all(isinstance(each, str) for each in (*required, *names))
    return bool(options and names and are_texts) and set(required) <= properties.keys() and all(map(_is_plain, inside))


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
        also(node, {"anyOf": node["oneOf"]})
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
