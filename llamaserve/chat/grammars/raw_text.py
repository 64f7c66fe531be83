"""Strings in the formats that write them with no escapes."""

from llamaserve.chat.grammars.lark import ANY_TEXT, Lark
from llamaserve.chat.schemas.branches import field
from llamaserve.chat.schemas.compiler import terminal_compiles
from llamaserve.chat.schemas.normal_form import BY_TYPE
from llamaserve.chat.schemas.patterns import FORMAT_PATTERNS, as_terminal
from llamaserve.core.requests import JsonSchema


def is_limited(schema: JsonSchema) -> bool:
    return bool(BY_TYPE["string"] & schema.keys())


def raw_text(lark: Lark, schema: JsonSchema, closer: str) -> str:
    """The terminal of a string that never holds `closer`, which is a regular expression."""
    most = schema["maxLength"] if isinstance(schema.get("maxLength"), int) else ""
    limits = [f"/(?s:.{{{field(schema, 'minLength', int)},{most}}})/", f"~/{ANY_TEXT}{closer}{ANY_TEXT}/"]
    wanted = {
        "pattern": field(schema, "pattern", str),
        "format": FORMAT_PATTERNS.get(field(schema, "format", str)),
    }
    for keyword in filter(schema.__contains__, wanted):
        pattern = wanted[keyword]
        if pattern is not None and terminal_compiles(limit := as_terminal(pattern)):
            limits.append(limit)
        else:
            lark.unenforced.add(keyword)
    return lark.terminal(" & ".join(limits))
