"""Puts an llguidance grammar together, rule by rule."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count, groupby
from types import MappingProxyType
from typing import Any

from llamaserve.chat.parsing.patterns import GAP, steps
from llamaserve.chat.parsing.schemas import Budget, target
from llamaserve.core.jobs import Grammar
from llamaserve.core.requests import JsonSchema

NOTHING = '""'
SPACE = "SPACE?"

_TERMINALS = ("SPACE: /[ \\n]{1,8}/", "ID: /[A-Za-z0-9_-]{1,40}/")
_SLOTS = {GAP: SPACE, "$id": "ID", "$extra_id": '(", \\"id\\": \\"" ID "\\"")?'}
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)
_EMPTY: Mapping[str, str] = MappingProxyType({})
_STEPS = 500_000
_CHARACTERS_A_STEP = 16


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def _fixed(text: str) -> str:
    """Fixed JSON is cut where a schema's grammar cuts it, so that either of the two can follow the same beginning."""
    pieces = _JSON_TOKEN.findall(text) if text.startswith('{"') else [text]
    return " ".join(map(literal, pieces))


def spell(pattern: str, texts: Mapping[str, str] = _EMPTY, rules: Mapping[str, str] = _EMPTY) -> str:
    """A pattern in Lark, with some slots filled by fixed texts and others by rules."""
    rules = {**_SLOTS, **rules}
    # The lexer does not backtrack, so fixed text goes in one piece: a name may be the start of another.
    runs = groupby(steps(pattern), key=rules.__contains__)
    parts = [
        " ".join(rules[step] for step in run) if is_rule else _fixed("".join(texts.get(step, step) for step in run))
        for is_rule, run in runs
    ]
    return " ".join(parts) or NOTHING


class Lark:
    def __init__(self) -> None:
        self.budget = Budget(_STEPS)
        self._rules: list[str] = []
        self._schemas: dict[str, JsonSchema] = {}
        self._names = (f"r{number}" for number in count())

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([f"start: {start}", *self._rules, *_TERMINALS]), self._schemas, any_split=True)

    def new_name(self) -> str:
        return next(self._names)

    def define(self, name: str, body: str) -> None:
        self.budget.spend(1 + len(body) // _CHARACTERS_A_STEP)
        self._rules.append(f"{name}: {body}")

    def rule(self, body: str, *, lazy: bool = False) -> str:
        name = self.new_name()
        self.define(name + "[lazy]" * lazy, body)
        return name

    def schema(self, schema: JsonSchema) -> str:
        name = f"{self.new_name()}_json"
        self._schemas[name] = schema
        return f"@{name}"

    def part_of_schema(self, part: JsonSchema, root: JsonSchema) -> str:
        """Like `schema`, for a part that may refer to others: it gets a copy of each."""
        parts: list[object] = [part]
        places: dict[object, int] = {}

        def relink(node: dict[str, Any]) -> dict[str, Any]:
            if (found := target(reference := node.get("$ref"), root)) is not None:
                if places.setdefault(reference, len(parts)) == len(parts):
                    parts.append(found)
                node["$ref"] = f"#/$defs/{places[reference]}"
            return node

        definitions = {}
        for place, original in enumerate(parts):  # which grows
            text = json.dumps(original)
            self.budget.spend(1 + len(text) // _CHARACTERS_A_STEP)
            definitions[str(place)] = json.loads(text, object_hook=relink)
        return self.schema({"$ref": "#/$defs/0", "$defs": definitions})
