"""Puts an llguidance grammar together, rule by rule."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby

from llamaserve.chat.parsing.patterns import GAP, steps
from llamaserve.chat.parsing.schemas import target
from llamaserve.core.errors import LimitExceeded
from llamaserve.core.jobs import Grammar
from llamaserve.core.requests import JsonSchema

NOTHING = '""'
SPACE = "SPACE?"

_TERMINALS = ("SPACE: /[ \\n]{1,8}/", "ID: /[A-Za-z0-9_-]{1,40}/")
_SLOTS = {GAP: SPACE, "$id": "ID", "$extra_id": '(", \\"id\\": \\"" ID "\\"")?'}
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_MAX_WORK = 200_000  # rules and copied schema nodes; references can make a small schema ask for far more


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def spell(pattern: str, texts: Mapping[str, str] = {}, rules: Mapping[str, str] = {}) -> str:
    """A pattern in Lark, with some slots filled by fixed texts and others by rules."""
    rules = {**_SLOTS, **rules}
    # The lexer does not backtrack, so fixed text goes in one piece: a name may be the start of another.
    runs = groupby(steps(pattern), key=rules.__contains__)
    parts = [
        " ".join(rules[step] for step in run) if is_rule else literal("".join(texts.get(step, step) for step in run))
        for is_rule, run in runs
    ]
    return " ".join(parts) or NOTHING


class Lark:
    def __init__(self) -> None:
        self._rules: list[str] = []
        self._schemas: dict[str, JsonSchema] = {}
        self._work = 0

    def grammar(self, start: str) -> Grammar:
        return Grammar("\n".join([f"start: {start}", *self._rules, *_TERMINALS]), self._schemas, any_split=True)

    def new_name(self) -> str:
        self.spend()
        return f"r{self._work}"

    def define(self, name: str, body: str) -> None:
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
        """Like `schema`, for a part that refers to others: it gets a copy of each."""
        names: dict[str, str] = {}
        pending: list[str] = []

        def copy(node: object, is_schema: bool = True) -> object:
            self.spend()
            if isinstance(node, list):
                return [copy(item) for item in node]
            if not isinstance(node, Mapping):
                return node
            copied = {
                key: value if is_schema and key in _DATA_KEYWORDS else copy(value, not is_schema or key != "properties")
                for key, value in node.items()
                if not is_schema or key not in ("$defs", "definitions")
            }
            if target(reference := node.get("$ref"), root) is not None:
                if reference not in names:
                    names[node["$ref"]] = str(len(names))
                    pending.append(node["$ref"])
                copied["$ref"] = f"#/$defs/{names[node['$ref']]}"
            return copied

        whole = copy(part)
        definitions = {names[reference]: copy(target(reference, root)) for reference in pending}  # which grows
        return self.schema({"allOf": [whole], "$defs": definitions})

    def spend(self) -> None:
        self._work += 1
        if self._work > _MAX_WORK:
            raise LimitExceeded("The tools' schemas are too large for a grammar. Send fewer or simpler ones.", "tools")
