"""Converts any version of JSON Schema to 2020-12, with no annotations and every `$ref` into the root's `$defs`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from referencing import Registry, exceptions
from referencing.jsonschema import DRAFT202012, specification_with

from llamaserve.chat.schemas.branches import resolve_ref
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import JsonSchema

Node = dict[str, Any]

# The keywords whose value is one schema, a list of schemas, and schemas by name.
_ONE = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTED = {"allOf", "anyOf", "oneOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs"}
BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"}
    | {"contains", "minContains", "maxContains"},
    "object": {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"}
    | {"required", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"},
}
BY_TYPE["integer"] = BY_TYPE["number"]
_FOR_ANY_TYPE = {"type", "const", "enum", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "$ref"}


class InvalidSchema(InvalidRequest):
    """A schema is not valid. The message is only the cause, since the caller knows which schema it was."""


def map_subschemas(node: Node, change: Callable[[Any], Any]) -> Node:
    """Returns a copy of a node, with `change` applied to each schema directly inside it."""

    def changed(keyword: str, value: Any) -> Any:
        if keyword in _LISTED and isinstance(value, list):
            return list(map(change, value))
        if keyword in _NAMED and isinstance(value, Mapping):
            return {name: change(each) for name, each in value.items()}
        return change(value) if keyword in _ONE else value

    return {keyword: changed(keyword, value) for keyword, value in node.items()}


def normal_form(schema: JsonSchema) -> tuple[Node, frozenset[str]]:
    """Returns the converted schema, and the keywords left out of it: a `$ref` to another document is never fetched."""
    try:
        return _Normaliser(schema).run()
    except (exceptions.PointerToNowhere, exceptions.NoSuchAnchor, exceptions.InvalidAnchor) as error:
        raise InvalidSchema(f"its $ref to {error.ref!r:.200} leads nowhere") from None
    except (TypeError, AttributeError, ValueError):  # from following a reference through something that is no schema
        raise InvalidSchema("an `$id` or a `$ref` in it is malformed") from None


class _Normaliser:
    def __init__(self, schema: JsonSchema) -> None:
        self._root = schema
        self._specification = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        self._resolver = Registry[Any]().resolver_with_root(self._specification.create_resource(schema))
        self._names: dict[int, str] = {}  # by the identity of the target
        self._targets: list[tuple[Any, Any]] = []  # each with its resolver
        self._left_out: set[str] = set()

    def run(self) -> tuple[Node, frozenset[str]]:
        root = self._normalise(self._root, self._resolver)
        definitions = {}
        for contents, resolver in self._targets:  # which grows
            definitions[self._names[id(contents)]] = self._normalise(contents, resolver)
        return root | ({"$defs": definitions} if definitions else {}), frozenset(self._left_out)

    def _normalise(self, given: Any, resolver: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        node = _upgrade_keywords(dict(given))
        kept = _keywords_that_apply(node)
        node = map_subschemas(
            {keyword: value for keyword, value in node.items() if keyword in kept},
            lambda child: self._normalise(child, self._resolver_for(child, resolver)),
        )
        if isinstance(node.get("$ref"), str):
            node |= self._rewrite_ref(node.pop("$ref"), resolver)
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True else node  # OpenAPI's word

    def _resolver_for(self, child: Any, resolver: Any) -> Any:
        """Returns the resolver for the references inside a subschema, whose `$id` may change their base."""
        has_id = isinstance(child, Mapping) and isinstance(child.get("$id", child.get("id")), str)
        return resolver.in_subresource(self._specification.create_resource(child)) if has_id else resolver

    def _rewrite_ref(self, reference: str, resolver: Any) -> Node:
        """Returns a `$ref` into the root's `$defs`, and queues its target to be put there."""
        # The library follows a pointer only through keywords of the one version that it has assumed.
        contents = resolve_ref(reference, self._root) if resolver is self._resolver else None
        if contents is None:
            try:
                resolved = resolver.lookup(reference)
            except exceptions.Unresolvable as error:
                if type(error) is not exceptions.Unresolvable:
                    raise
                self._left_out.add("$ref")
                return {}
            contents, resolver = resolved.contents, resolved.resolver
        if id(contents) not in self._names:
            word = re.sub(r"\W", "", reference.rpartition("/")[2], flags=re.ASCII)[:40]
            self._names[id(contents)] = f"{word}-{len(self._targets)}"
            self._targets.append((contents, resolver))
        return {"$ref": f"#/$defs/{self._names[id(contents)]}"}


def _upgrade_keywords(node: Node) -> Node:
    """Replaces the keywords of older versions with those of 2020-12, in place."""
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    dependencies = node.get("dependencies")
    if isinstance(dependencies, Mapping):
        node["dependentSchemas"] = {
            key: {"required": needs} if isinstance(needs, list) else needs for key, needs in dependencies.items()
        }
    for dynamic in {"$dynamicRef", "$recursiveRef"} & node.keys():  # within one document, these lead where $ref does
        node["$ref"] = node[dynamic]
    return node


def _keywords_that_apply(node: Node) -> set[str]:
    named = node.get("type", list(BY_TYPE))
    types = [name for name in BY_TYPE if name == named or (isinstance(named, list) and name in named)]
    return _FOR_ANY_TYPE.union(*(BY_TYPE[name] for name in types))
