"""The grammar of one tool's arguments, in the notation of its format."""

import json
import re
from collections.abc import Mapping

from llamaserve.chat.grammars.lark import NOTHING, SPACE, Lark, either, literal, spell
from llamaserve.chat.parsing.formats import Keywords, Tags
from llamaserve.chat.parsing.patterns import GAP
from llamaserve.chat.parsing.schemas import branches, field
from llamaserve.chat.rendering.tool_prompt import write_value
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import JsonSchema

_ANY_TEXT = "/(?s:.*)/"
_BARE_KEY = "/[A-Za-z0-9_-]+/"
_ATOM = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\]){0,200}\]|.")  # of a regular expression
_PYTHON = {"boolean": '"True" | "False"', "null": '"None"', "string": r"/'([^'\\]|\\['\\nt])*'/"}
_STRING_LIMITS = {"minLength", "maxLength", "pattern"}
_COMPOSITION = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


def arguments_rule(lark: Lark, parameters: JsonSchema, notation: Keywords | Tags | None) -> str:
    parameters = {"type": "object", **(parameters or {"properties": {}})}
    if notation is None:
        return lark.schema(_closed(parameters))
    return _Arguments(lark, parameters).rule(notation)


def _closed(parameters: JsonSchema) -> JsonSchema:
    """A tool has no use for arguments that it does not declare, and a small model would invent them."""
    undeclared = _properties(parameters).keys() - field(parameters, "properties", dict).keys()
    if "properties" not in parameters or undeclared or _COMPOSITION & parameters.keys():
        return parameters
    return {**parameters, "additionalProperties": False}


def _properties(schema: JsonSchema) -> dict[str, tuple[object, bool]]:
    """Each key's schema, and whether the key is required."""
    required = dict.fromkeys((key for key in field(schema, "required", list) if isinstance(key, str)), True)
    schemas = {**field(schema, "properties", dict)}
    schemas |= {key: True for key in required if key not in schemas}
    return {key: (value, key in required) for key, value in schemas.items() if value is not False}


def _raw_text(schema: JsonSchema) -> str:
    """The regular expression of a string that has no quotes or escapes."""
    most = schema["maxLength"] if isinstance(schema.get("maxLength"), int) else ""
    length = f"/(?s:.{{{field(schema, 'minLength', int)},{most}}})/"
    if not (atoms := _ATOM.findall(field(schema, "pattern", str))):
        return length
    # Lark matches whole texts, so an end without an anchor is padded and the anchors themselves go.
    start, end = ("" if anchor in atoms else "(?s:.*)" for anchor in "^$")
    body = "".join(atom for atom in atoms if atom not in ("^", "$"))
    body = re.sub(r"(?s)\\.|[/\n]", lambda found: {"/": "\\/", "\n": "\\n"}.get(found[0], found[0]), body)
    return f"({length} & /{start}(?:{body}){end}/)"


class _Arguments:
    def __init__(self, lark: Lark, root: JsonSchema) -> None:
        self._lark = lark
        self._root = root
        self._named: dict[int, str] = {}  # by the identity of a schema, which may contain itself
        self._pending: list[object] = []

    def rule(self, notation: Keywords | Tags) -> str:
        shapes = self._branches(self._root)
        if isinstance(notation, Tags):
            return self._lark.rule(either(self._tags(shape, notation) for shape in shapes))
        name = self._lark.rule(either(self._keywords(shape, notation) for shape in shapes))
        for schema in self._pending:  # which grows
            options = (self._lark.rule(self._value(branch, notation)) for branch in self._branches(schema))
            self._lark.define(self._named[id(schema)], either(options))
        return name

    def _branches(self, schema: object) -> list[JsonSchema]:
        found = []
        for branch in branches(schema, self._root, self._lark.budget):
            if "$ref" in branch:
                raise InvalidRequest(f"A tool's schema has a $ref to {branch['$ref']}, which is not in it.", "tools")
            found.append(branch)
        if not found:
            raise InvalidRequest(f"No value fits this part of a tool's schema: {json.dumps(schema)[:200]}", "tools")
        return found

    def _json(self, schema: JsonSchema) -> str:
        return self._lark.part_of_schema(schema, self._root)

    def _json_or_python(self, schema: JsonSchema) -> str:
        if schema["type"] not in _PYTHON or {"const", "format", *_STRING_LIMITS} & schema.keys():
            return self._json(schema)
        return either([self._json(schema), _PYTHON[schema["type"]]])

    def _tags(self, shape: JsonSchema, tags: Tags) -> str:
        members = []
        for key, (schema, needed) in _properties(shape).items():
            options = (self._lark.rule(self._tagged(key, branch, tags)) for branch in self._branches(schema))
            members.append(f"({either(options)} {SPACE}){'' if needed else '?'}")
        return " ".join(members) or NOTHING

    def _tagged(self, key: str, schema: JsonSchema, tags: Tags) -> str:
        head, closer = tags.argument.split("$value")
        is_string = schema["type"] == "string"
        padding = GAP if head.endswith(GAP) else ""
        texts = {"$key": key, "$is_string": json.dumps(is_string), "$padding": padding}
        opener = spell(head.removesuffix(GAP) + "$padding", texts)
        if not is_string:
            return f"{opener} {self._json_or_python(schema)} {literal(closer)}"
        if "const" in schema:
            return f"{opener} {literal(schema['const'] + closer)}"
        text = _raw_text(schema) if _STRING_LIMITS & schema.keys() else _ANY_TEXT
        end = literal(closer.lstrip(GAP) if text == _ANY_TEXT else closer)
        return f"{opener} {self._lark.rule(f'{text} {end}', lazy=True)}"

    def _keywords(self, shape: JsonSchema, notation: Keywords) -> str:
        comma, properties = literal(notation.comma), _properties(shape)
        first = rest = NOTHING  # the members from here on, when none came before and when one did
        if "properties" not in shape and not properties and shape.get("additionalProperties") is not False:
            member = f"{_BARE_KEY} {literal(notation.assign)} {self._name(shape.get('additionalProperties', True))}"
            first = f"({member} ({comma} {member})*)?"
        for key in reversed(sorted(properties, key=str.lower) if notation.quote else properties):
            schema, needed = properties[key]
            member = f"{literal(key + notation.assign)} {self._name(schema)}"
            first = self._lark.rule(f"{member} {rest}" if needed else f"{member} {rest} | {first}")
            rest = self._lark.rule(f"({comma} {member}){'' if needed else '?'} {rest}")
        return f"{literal(notation.open)} {first} {literal(notation.close)}"

    def _name(self, schema: object) -> str:
        if id(schema) not in self._named:
            self._named[id(schema)] = self._lark.new_name()
            self._pending.append(schema)
        return self._named[id(schema)]

    def _value(self, schema: JsonSchema, notation: Keywords) -> str:
        kind = schema["type"]
        if "const" in schema:
            return literal(write_value(notation, schema["const"]))
        if not notation.quote:
            return self._json_or_python(schema)
        if kind == "string":
            quote = literal(notation.quote)
            return f"{quote} {self._lark.rule(f'{_raw_text(schema)} {quote}', lazy=True)}"
        if kind == "object":
            return self._keywords(schema, notation)
        return self._array(schema, notation) if kind == "array" else self._json(schema)

    def _array(self, schema: JsonSchema, notation: Keywords) -> str:
        comma = literal(notation.comma)
        if fixed := field(schema, "prefixItems", list):
            return f'"[" {f" {comma} ".join(map(self._name, fixed))} "]"'
        least, most = field(schema, "minItems", int), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[]"'
        item = self._name(schema["items"] if isinstance(schema.get("items"), Mapping) else True)
        more = f"({comma} {item}){{{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}}}"
        return f'"[" ({item} {"" if most == 1 else more}){"" if least else "?"} "]"'
