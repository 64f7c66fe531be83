"""The grammar of the values in a call. It takes the near-JSON that the parser reads, with any spacing."""

import json
import re
from typing import Any

from llamaserve.chat.grammars.lark import ANY_TEXT, BLANK, SPACE, Lark, either, exactly, one_of
from llamaserve.chat.grammars.members import members_of
from llamaserve.chat.grammars.raw_text import is_limited, raw_text
from llamaserve.chat.parsing.formats import JSON, Keywords
from llamaserve.chat.rendering.tool_prompt import write_value
from llamaserve.chat.schemas.branches import branches, field
from llamaserve.chat.schemas.compiler import compiles
from llamaserve.chat.schemas.normal_form import BY_TYPE, Node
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


class NoValue(Exception):
    """Nothing fits a part of the schema."""


def spellings(value: Any, notation: Keywords = JSON) -> str:
    """The regular expression of one constant."""
    if isinstance(value, str) and not notation.quote and value.isascii() and value.isidentifier():
        return f"(?:\"{value}\"|'{value}')"  # most keys, for which the rest takes too long
    texts = [write_value(notation, value), json.dumps(value)]
    if isinstance(value, list | dict):
        texts.append(json.dumps(value, separators=(",", ":")))
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not re.search(r"[\\'\n]", value)):
        texts.append(f"'{value}'" if isinstance(value, str) else str(value))
    return one_of(map(exactly, texts))


class Values:
    def __init__(self, lark: Lark, root: Node, notation: Keywords, is_open: bool) -> None:
        self._lark = lark
        self._root = root
        self._notation = notation  # of nested objects
        self._is_open = is_open

    def any_of(self, options: list[JsonSchema]) -> str:
        if not options:
            raise NoValue
        return self._lark.recursive(self.identity(options), lambda _: either(map(self._branch, options)))

    def identity(self, part: object) -> object:
        """All that the rule for a part of the schema depends on."""
        definitions = self._root.get("$defs") if '"$ref"' in (text := json.dumps(part)) else None
        return text, definitions, self._notation.quote, self._is_open

    def after_opener(self, shape: JsonSchema, notation: Keywords) -> str:
        """An object, from after its brace."""
        lark, members = self._lark, members_of(shape, self._root, self._lark, self._is_open)
        lark.unenforced |= _ONLY_IN_JSON & shape.keys()
        close = f"/{exactly(notation.close)}/ %if {members.may_end}"

        def from_a_key(name: str) -> str:
            after_a_value = lark.rule(f'"," {SPACE} {name}::_ | {close}', "::_")
            options = [
                f"{self._key(each.key, members.declared, notation)} {self.any_of(each.branches)} {SPACE} "
                f"{after_a_value}::{each.update} %if {each.condition}"
                for each in members.each
            ]
            return either([*options, close])

        return (
            f"{SPACE} {lark.recursive([self.identity(shape), notation.open, notation.quote], from_a_key, '::_')}::0x0"
        )

    def _key(self, key: str | None, declared: list[str], notation: Keywords) -> str:
        def spelled(key: str) -> str:
            return spellings(key) + (f"|{exactly(key)}" if notation != JSON and re.fullmatch(BARE_KEY, key) else "")

        assign = f"/{BLANK}{exactly(notation.assign)}{BLANK}/"
        if key is not None:
            return f"/{spelled(key)}/ {self._lark.terminal(assign)}"
        any_key = f"/{STRING}/" if notation == JSON else f"/{STRING}|{BARE_KEY}/"
        taken = f" & ~/{one_of(map(spelled, declared))}/" if declared else ""
        return f"{self._lark.terminal(any_key + taken)} {self._lark.terminal(assign)}"

    def _schema(self, schema: object) -> str:
        return self.any_of(list(branches(schema, self._root, self._lark.budget)))

    def _branch(self, schema: JsonSchema) -> str:
        kind, quote = schema["type"], exactly(self._notation.quote)
        if "enum" in schema:
            return f"/{one_of(spellings(value, self._notation) for value in schema['enum'])}/"
        if kind == "object" and _ONLY_IN_JSON & schema.keys() and not quote:
            return self._by_llguidance(schema)
        if kind == "object":
            return f'"{{" {self.after_opener(schema, self._notation)}'
        if kind == "array":
            items = self._items(schema)
            return f'"[" {SPACE} {items} "]" | "(" {SPACE} {items} ")"'
        quoted = self._by_llguidance(schema) if BY_TYPE.get(kind, set()) & schema.keys() else f"/{_SCALARS[kind]}/"
        if kind != "string" or not quote:
            return quoted
        text = raw_text(self._lark, schema, quote) if is_limited(schema) else f"/{ANY_TEXT}/"
        return f"/{quote}/ {self._lark.rule(f'{text} /{quote}/', '[lazy]')} | {quoted}"

    def _by_llguidance(self, schema: JsonSchema) -> str:
        kept = {key: value for key, value in schema.items() if key in BY_TYPE[schema["type"]] or key == "type"}
        if '"$ref"' in json.dumps(kept):
            kept["$defs"] = self._root.get("$defs", {})
        if not compiles(kept):
            self._lark.unenforced |= kept.keys() - {"type", "$defs"}
            kept = {"type": schema["type"]}
        return self._lark.schema(kept)

    def _items(self, schema: JsonSchema) -> str:
        """Each item may have a comma after it, and all but the last must."""
        fixed, least = field(schema, "prefixItems", list), field(schema, "minItems", int)
        others = list(branches(schema.get("items", True), self._root, self._lark.budget))
        most = schema.get("maxItems") if others else min(len(fixed), schema.get("maxItems", len(fixed)))
        comma, end = f'{SPACE} "," {SPACE}', f'{SPACE} ("," {SPACE})?'
        rest = None  # from some item on
        if others and (most is None or most > len(fixed)):
            item, low, high = self.any_of(others), least - len(fixed) - 1, most and most - len(fixed) - 1
            more = "" if high == 0 else f"({comma} {item}){{{max(low, 0)},{high or ''}}}"
            rest = self._lark.rule(f"{item} {more}")
        for index in reversed(range(len(fixed[:most]))):
            more = f"({comma} {rest}){'' if index + 1 < least else '?'}" if rest else ""
            rest = self._lark.rule(f"{self._schema(fixed[index])} {more}")
        return f"({rest} {end}){'' if least else '?'}" if rest else ""
