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
_CHARACTERS_PER_STEP = 16


def escape_regex(text: str) -> str:
    """Returns a regex for exactly this text, escaped so that Python and llguidance read it alike."""
    return _SPECIAL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def one_of(expressions: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(expressions))})"


_SLOTS = {
    GAP: BLANK,
    UNWRITTEN_GAP: BLANK,
    "$id": "[A-Za-z0-9_-]{0,40}",
    "$header": f"(?:{one_of(map(escape_regex, HEADER_SEPARATORS))}{HEADER_WORD}{{0,80}}){{0,10}}",
}


def expression(pattern: str, **slots: str) -> str:
    """Returns a call format's pattern as a regex, with the given regexes in its slots."""
    known = _SLOTS | {f"${name}": filling for name, filling in slots.items()}
    return "".join(known.get(step) or escape_regex(step) for step in steps(pattern))


def terminal(pattern: str) -> str:
    """Returns a call format's pattern as a Lark terminal, without the whitespace at its ends."""
    pattern = pattern.strip(GAP)
    return f"/{expression(pattern)}/" if pattern else NOTHING


def either(options: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(options))


class Lark:
    """A grammar under construction. Rules are named by their content, so that many tools share their common parts."""

    def __init__(self, steps: int = 2**62) -> None:
        self.budget = Budget(steps)
        self.rules: dict[str, str] = {SPACE: rf"{SPACE}: /[ \t\r\n]{{1,48}}/?"}
        self.schemas: dict[str, JsonSchema] = {}
        self.unenforced: set[str] = set()

    def source(self, start: str) -> str:
        """Returns the grammar's text, with `start` as the body of its start rule."""
        return "\n".join([f"start: {start}", *self.rules.values()])

    def rule(self, body: str, suffix: str = "") -> str:
        """Adds a rule, and returns its name. `suffix` follows the name: `[lazy]`, or `::_` for a parameter."""
        return self.recursive([body, suffix], lambda _: body, suffix)

    def recursive(self, identity: object, body: Callable[[str], str], suffix: str = "") -> str:
        """Adds a rule once for each `identity`, and returns its name. `body` is given that name, to refer to itself."""
        name = _hashed_name("r", identity)
        if name not in self.rules:
            self.rules[name] = ""
            self.rules[name] = f"{name}{suffix}: {body(name)}"
            self.budget.spend(1 + len(self.rules[name]) // _CHARACTERS_PER_STEP)
        return name

    def terminal(self, body: str) -> str:
        """Adds a named terminal, and returns its name. Only such a terminal may use `&` and `~`."""
        name = _hashed_name("T", body).upper()
        self.rules[name] = f"{name}: {body}"
        return name

    def schema(self, schema: JsonSchema) -> str:
        """Adds a JSON schema for llguidance to compile itself, and returns the reference to it."""
        name = _hashed_name("s", schema)
        self.budget.spend(1 + len(json.dumps(schema)) // _CHARACTERS_PER_STEP)
        self.schemas[name] = styled(schema)
        return f"@{name}"


def _hashed_name(prefix: str, content: object) -> str:
    return prefix + digest(json.dumps(content))[:12]
