"""The grammar of the values in a call. It takes the near-JSON that the parser reads, with any spacing."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llamaserve.chat.grammars.lark import ANY_TEXT, BLANK, SPACE, Lark, either, escape_regex, one_of
from llamaserve.chat.parsing.formats import JSON, Keywords
from llamaserve.chat.rendering.tool_prompt import write_value
from llamaserve.chat.schemas.branches import branches, field
from llamaserve.chat.schemas.compiler import compiles, terminal_compiles
from llamaserve.chat.schemas.normal_form import BY_TYPE, Node
from llamaserve.chat.schemas.regexes import FORMAT_PATTERNS, as_terminal
from llamaserve.core.requests import JsonSchema

STRING = "|".join(rf"{quote}(?s:[^{quote}\\]|\\.)*{quote}" for quote in "\"'")
BARE_KEY = r"[A-Za-z0-9_$@][A-Za-z0-9_$@.-]*"

_INTEGER = "-?(0|[1-9][0-9]*)"
_SCALARS = {
    "string": STRING,
    "integer": _INTEGER,
    "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]{{1,2}})?",
    "boolean": "true|false|True|False",
    "null": "null|None",
}
_ONLY_IN_JSON = {"patternProperties", "minProperties", "maxProperties"}  # llguidance has them, in a fixed order
_BITS = 64  # of a rule's parameter
_ALWAYS = "ge(_, 0x0)"  # llguidance refuses a rule whose conditions all ignore its parameter


class NoValue(Exception):
    """Nothing fits a part of the schema."""


@dataclass(frozen=True)
class MemberRule:
    key: str | None  # None stands for any key that is not declared
    branches: list[JsonSchema]
    is_required: bool
    condition: str  # under which it may come next
    update: str  # the parameter after it


@dataclass(frozen=True)
class Members:
    """Lets an object's keys come in any order. A rule's parameter has a bit for each key written so far."""

    each: list[MemberRule]
    may_end: str  # the condition under which the object may close

    @property
    def declared(self) -> list[str]:
        return [member.key for member in self.each if member.key is not None]


def constant_regex(value: Any, notation: Keywords = JSON) -> str:
    """Returns a regex for each way in which a model may write one constant."""
    if isinstance(value, str) and not notation.quote and value.isascii() and value.isidentifier():
        return f"(?:\"{value}\"|'{value}')"  # most keys, for which the rest takes too long
    texts = [write_value(notation, value), json.dumps(value)]
    if isinstance(value, list | dict):
        texts.append(json.dumps(value, separators=(",", ":")))
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not re.search(r"[\\'\n]", value)):
        texts.append(f"'{value}'" if isinstance(value, str) else str(value))
    return one_of(map(escape_regex, texts))


class Values:
    """Adds the rules for the values of one tool's schema to a grammar."""

    def __init__(self, lark: Lark, root: Node, notation: Keywords, allows_extra_keys: bool) -> None:
        self._lark = lark
        self._root = root
        self._notation = notation  # of nested objects
        self._allows_extra_keys = allows_extra_keys  # where the schema is silent; small models invent such keys

    def any_of(self, options: list[JsonSchema]) -> str:
        """Adds the rule for a value that fits one of these branches, and returns its name."""
        if not options:
            raise NoValue
        return self._lark.recursive(self.identity(options), lambda _: either(map(self._branch_rule, options)))

    def identity(self, part: object) -> object:
        """Returns all that the rule for a part of the schema depends on, from which the rule gets its name."""
        text = json.dumps(part)
        definitions = self._root.get("$defs") if '"$ref"' in text else None
        return text, definitions, self._notation.quote, self._allows_extra_keys

    def members(self, shape: JsonSchema) -> Members:
        """Returns when each key of an object may come, and when the object may end."""
        declared = field(shape, "properties", dict)
        others = shape.get("additionalProperties", self._allows_extra_keys or "properties" not in shape)
        required = dict.fromkeys(field(shape, "required", list))
        may_end = f"is_ones([0:{min(len(required), _BITS)}])" if required else _ALWAYS
        each = []
        for bit, key in enumerate(required | declared):
            found = self._branches(declared.get(key, shape.get("additionalProperties", True)))
            condition, update = (f"bit_clear({bit})", f"set_bit({bit})") if bit < _BITS else (_ALWAYS, "_")
            if found:
                each.append(MemberRule(key, found, key in required, condition, update))
        found = self._branches(True if "patternProperties" in shape else others)
        if found:
            # In front of the declared keys, an undeclared one is nearly always a wrong name or a wrapper around them.
            after_declared = may_end if required or not each or "additionalProperties" in shape else "ne(_, 0x0)"
            each.append(MemberRule(None, found, False, after_declared, "_"))
        if len(required) > _BITS:
            self._lark.unenforced.add("required")
        return Members(each, may_end)

    def after_opener(self, shape: JsonSchema, notation: Keywords) -> str:
        """Returns the grammar of an object, from after its opening bracket."""
        lark = self._lark
        members = self.members(shape)
        lark.unenforced |= _ONLY_IN_JSON & shape.keys()
        close = f"/{escape_regex(notation.close)}/ %if {members.may_end}"

        def from_a_key(name: str) -> str:
            after_a_value = lark.rule(f'"," {SPACE} {name}::_ | {close}', "::_")
            options = [
                f"{self._key_rule(each.key, members.declared, notation)} {self.any_of(each.branches)} {SPACE} "
                f"{after_a_value}::{each.update} %if {each.condition}"
                for each in members.each
            ]
            return either([*options, close])

        identity = [self.identity(shape), notation.open, notation.quote]
        return f"{SPACE} {lark.recursive(identity, from_a_key, '::_')}::0x0"

    def _key_rule(self, key: str | None, declared: list[str], notation: Keywords) -> str:
        """Returns the grammar of a key and the sign after it. None stands for any key that is not declared."""

        def key_regex(key: str) -> str:
            may_be_bare = notation != JSON and re.fullmatch(BARE_KEY, key)
            return f"{constant_regex(key)}|{escape_regex(key)}" if may_be_bare else constant_regex(key)

        assign = f"/{BLANK}{escape_regex(notation.assign)}{BLANK}/"
        if key is not None:
            return f"/{key_regex(key)}/ {self._lark.terminal(assign)}"
        any_key = f"/{STRING}/" if notation == JSON else f"/{STRING}|{BARE_KEY}/"
        taken = f" & ~/{one_of(map(key_regex, declared))}/" if declared else ""
        return f"{self._lark.terminal(any_key + taken)} {self._lark.terminal(assign)}"

    def _branches(self, schema: object) -> list[JsonSchema]:
        return list(branches(schema, self._root, self._lark.budget))

    def _branch_rule(self, schema: JsonSchema) -> str:
        """Returns the grammar of a value that fits a plain schema of one type."""
        kind, quote = schema["type"], escape_regex(self._notation.quote)
        if "enum" in schema:
            return f"/{one_of(constant_regex(value, self._notation) for value in schema['enum'])}/"
        if kind == "object" and _ONLY_IN_JSON & schema.keys() and not quote:
            return self._delegate_to_llguidance(schema)
        if kind == "object":
            return f'"{{" {self.after_opener(schema, self._notation)}'
        if kind == "array":
            items = self._items_rule(schema)
            return f'"[" {SPACE} {items} "]" | "(" {SPACE} {items} ")"'
        quoted = self._delegate_to_llguidance(schema) if has_limits(schema) else f"/{_SCALARS[kind]}/"
        if kind != "string" or not quote:
            return quoted
        text = raw_string_terminal(self._lark, schema, quote) if has_limits(schema) else f"/{ANY_TEXT}/"
        return f"/{quote}/ {self._lark.rule(f'{text} /{quote}/', '[lazy]')} | {quoted}"

    def _delegate_to_llguidance(self, schema: JsonSchema) -> str:
        """Returns a reference to llguidance's own grammar for a schema, or for its type alone if that fails."""
        kept = {key: value for key, value in schema.items() if key in BY_TYPE[schema["type"]] or key == "type"}
        if '"$ref"' in json.dumps(kept):
            kept["$defs"] = self._root.get("$defs", {})
        if not compiles(kept):
            self._lark.unenforced |= kept.keys() - {"type", "$defs"}
            kept = {"type": schema["type"]}
        return self._lark.schema(kept)

    def _items_rule(self, schema: JsonSchema) -> str:
        """Returns the grammar of an array's items, between its brackets. A comma may follow the last."""
        fixed = field(schema, "prefixItems", list)
        least = field(schema, "minItems", int)
        others = self._branches(schema.get("items", True))
        most = schema.get("maxItems") if others else min(len(fixed), schema.get("maxItems", len(fixed)))
        comma = f'{SPACE} "," {SPACE}'
        end = f'{SPACE} ("," {SPACE})?'
        rest = None  # the rule for all items from some index on, built from the last to the first
        if others and (most is None or most > len(fixed)):
            item = self.any_of(others)
            low = max(least - len(fixed) - 1, 0)  # how many more must follow the first of them
            high = "" if most is None else most - len(fixed) - 1
            more = "" if high == 0 else f"({comma} {item}){{{low},{high}}}"
            rest = self._lark.rule(f"{item} {more}")
        for index in reversed(range(len(fixed[:most]))):
            optional = "" if index + 1 < least else "?"
            more = f"({comma} {rest}){optional}" if rest else ""
            rest = self._lark.rule(f"{self.any_of(self._branches(fixed[index]))} {more}")
        optional = "" if least else "?"
        return f"({rest} {end}){optional}" if rest else ""


def has_limits(branch: JsonSchema) -> bool:
    """Returns whether a plain schema asks for more than its type."""
    return bool(BY_TYPE.get(branch["type"], set()) & branch.keys())


def raw_string_terminal(lark: Lark, schema: JsonSchema, closer: str) -> str:
    """Adds the terminal of a string with no escapes, which never holds the regex `closer`. Returns its name."""
    most = schema["maxLength"] if isinstance(schema.get("maxLength"), int) else ""
    limits = [f"/(?s:.{{{field(schema, 'minLength', int)},{most}}})/", f"~/{ANY_TEXT}{closer}{ANY_TEXT}/"]
    wanted = {
        "pattern": field(schema, "pattern", str),
        "format": FORMAT_PATTERNS.get(field(schema, "format", str)),
    }
    for keyword, pattern in wanted.items():
        if keyword not in schema:
            continue
        if pattern is not None and terminal_compiles(as_terminal(pattern)):
            limits.append(as_terminal(pattern))
        else:
            lark.unenforced.add(keyword)
    return lark.terminal(" & ".join(limits))
