"""Puts an llguidance grammar together, rule by rule.

Its lexer takes the longest text that any terminal could still match, and never goes back. So a terminal must not
run on into the beginning of one that could follow a shorter rival.
"""

import json
import re
from collections.abc import Callable, Iterable

from llamaserve.chat.parsing.patterns import GAP, HEADER_SEPARATORS, HEADER_WORD, UNWRITTEN_GAP, steps
from llamaserve.chat.schemas.branches import Budget
from llamaserve.chat.schemas.compiler import digest, styled
from llamaserve.core.requests import JsonSchema

NOTHING = '""'
SPACE = "space"
BLANK = r"[ \t\r\n]{0,48}"  # bounded, so that a reply can't pad itself for ever
ANY_TEXT = "(?s:.*)"

_SPECIAL = re.compile(r"""[^\w"'<>:,=\x80-\U0010ffff]""")
_CHARACTERS_A_STEP = 16


def exactly(text: str) -> str:
    """A regular expression that Python and llguidance read alike."""
    return _SPECIAL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def one_of(expressions: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(expressions))})"


_SLOTS = {
    GAP: BLANK,
    UNWRITTEN_GAP: BLANK,
    "$id": "[A-Za-z0-9_-]{0,40}",
    "$header": f"(?:{one_of(map(exactly, HEADER_SEPARATORS))}{HEADER_WORD}{{0,80}}){{0,10}}",
}


def expression(pattern: str, **slots: str) -> str:
    """A format's pattern as a regular expression, with others in its slots."""
    known = _SLOTS | {f"${name}": filling for name, filling in slots.items()}
    return "".join(known.get(step) or exactly(step) for step in steps(pattern))


def terminal(pattern: str) -> str:
    """A format's pattern, without the whitespace at its ends."""
    return f"/{expression(pattern)}/" if (pattern := pattern.strip(GAP)) else NOTHING


def either(options: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(options))


class Lark:
    """A rule's name comes from its content, so that the grammars of many tools share their common parts."""

    def __init__(self, steps: int = 2**62) -> None:
        self.budget = Budget(steps)
        self.rules: dict[str, str] = {SPACE: rf"{SPACE}: /[ \t\r\n]{{1,48}}/?"}
        self.schemas: dict[str, JsonSchema] = {}
        self.unenforced: set[str] = set()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.rules.values()])

    def include(self, other: "Lark") -> None:
        self.rules |= other.rules
        self.schemas |= other.schemas

    def rule(self, body: str, suffix: str = "") -> str:
        return self.recursive([body, suffix], lambda _: body, suffix)

    def recursive(self, identity: object, body: Callable[[str], str], suffix: str = "") -> str:
        """A rule whose body is made once, and may use the rule's own name."""
        name = _name("r", identity)
        if name not in self.rules:
            self.rules[name] = ""
            self.rules[name] = f"{name}{suffix}: {body(name)}"
            self.budget.spend(1 + len(self.rules[name]) // _CHARACTERS_A_STEP)
        return name

    def terminal(self, body: str) -> str:
        """For `&` and `~`, which only a named terminal may have."""
        name = _name("T", body).upper()
        self.rules[name] = f"{name}: {body}"
        return name

    def schema(self, schema: JsonSchema) -> str:
        name = _name("s", schema)
        self.budget.spend(1 + len(json.dumps(schema)) // _CHARACTERS_A_STEP)
        self.schemas[name] = styled(schema)
        return f"@{name}"


def _name(prefix: str, content: object) -> str:
    return prefix + digest(json.dumps(content))[:12]
