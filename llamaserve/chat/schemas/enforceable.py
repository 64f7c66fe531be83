"""Reduces a schema to what a grammar can enforce, and names the keywords that it had to drop."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import regex

from llamaserve.chat.schemas.branches import field
from llamaserve.chat.schemas.compiler import compiles
from llamaserve.chat.schemas.normal_form import BY_TYPE, InvalidSchema, Node, map_subschemas, normal_form
from llamaserve.chat.schemas.regexes import is_too_long, without_assertions
from llamaserve.chat.schemas.rewrites import add_constraint, rewrite
from llamaserve.chat.schemas.validation import check_schema
from llamaserve.core.requests import JsonSchema

_UNSUPPORTED = {"uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else", "propertyNames"}
_UNSUPPORTED |= {"dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"}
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
    """Returns as much of a schema as llguidance compiles, and the keywords that were dropped for that.

    Raises InvalidSchema, but not for a flaw that leaves the schema's meaning clear enough to compile.
    """
    normal, unenforced = normal_form(schema)
    result = _edit_nodes(Enforceable(normal, unenforced), lambda node: _rewrite_or_drop(node, normal))
    if compiles(result.schema):
        return result
    check_schema(normal)
    result = _edit_nodes(result, _drop_uncompilable)
    given_up: list[str] = []
    for keyword in _LAST_RESORTS:
        if compiles(_drop_everywhere(result, given_up).schema):
            break
        if keyword in _drop_everywhere(result, [keyword]).unenforced:  # the schema uses it
            given_up.append(keyword)
    for keyword in given_up[:-1]:  # takes back those that were not the cause; the last surely was
        others = [each for each in given_up if each != keyword]
        if compiles(_drop_everywhere(result, others).schema):
            given_up = others
    return _drop_everywhere(result, given_up)


def _edit_nodes(whole: Enforceable, change: Callable[[Node], Collection[str]]) -> Enforceable:
    """Calls `change` on a copy of each subschema. It edits that copy, and returns the keywords that it dropped."""
    unenforced = set(whole.unenforced)

    def visit(node: object) -> object:
        if not isinstance(node, dict):
            return node
        copy = dict(node)
        unenforced.update(change(copy))
        return map_subschemas(copy, visit)

    schema = visit(whole.schema)
    assert isinstance(schema, dict)
    return Enforceable(schema, frozenset(unenforced))


def _drop(node: Node, keywords: Collection[str]) -> set[str]:
    """Removes keywords from a node, so that it allows no less than before. Returns those that it had."""
    dropped = node.keys() & keywords
    if "oneOf" in dropped:
        add_constraint(node, {"anyOf": node["oneOf"]})
    if "patternProperties" in dropped:
        node.pop("additionalProperties", None)  # or it would apply to their keys
    for keyword in dropped:
        del node[keyword]
    return dropped


def _drop_everywhere(whole: Enforceable, keywords: Collection[str]) -> Enforceable:
    return _edit_nodes(whole, lambda node: _drop(node, keywords))


def _rewrite_or_drop(node: Node, root: Node) -> set[str]:
    """Rewrites what llguidance does not implement, or else removes it. Returns the keywords that were removed."""
    rewrite(node, root)
    unenforced = _drop(node, _UNSUPPORTED)
    if any(map(is_too_long, field(node, "patternProperties", dict))):
        unenforced |= _drop(node, ["patternProperties"])
    pattern = field(node, "pattern", str)
    if is_too_long(pattern):
        unenforced |= _drop(node, ["pattern"])
    elif pattern != without_assertions(pattern):
        node["pattern"] = without_assertions(pattern)
        unenforced.add("pattern")
    return unenforced


def _drop_uncompilable(node: Node) -> set[str]:
    """Removes the string and number keywords that fail to compile even alone, and returns them."""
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
