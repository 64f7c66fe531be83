"""Strings in the formats that write them with no escapes."""

from llamaserve.chat.grammars.lark import ANY_TEXT, Lark
from llamaserve.chat.schemas.branches import field
from llamaserve.chat.schemas.compiler import terminal_compiles
from llamaserve.chat.schemas.normal_form import BY_TYPE
from llamaserve.chat.schemas.patterns import as_terminal
from llamaserve.core.requests import JsonSchema

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-{_DAY}|02-29|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_HOST}",
    "uri": r'[A-Za-z][A-Za-z0-9+.-]*:[^\s<>"]*',
}
_FORMATS = {name: f"^{pattern}$" for name, pattern in _FORMATS.items()}


def is_limited(schema: JsonSchema) -> bool:
    return bool(BY_TYPE["string"] & schema.keys())


def raw_text(lark: Lark, schema: JsonSchema, closer: str) -> str:
    """The terminal of a string that never holds `closer`, which is a regular expression."""
    most = schema["maxLength"] if isinstance(schema.get("maxLength"), int) else ""
    limits = [f"/(?s:.{{{field(schema, 'minLength', int)},{most}}})/", f"~/{ANY_TEXT}{closer}{ANY_TEXT}/"]
    wanted = {
        "pattern": field(schema, "pattern", str),
        "format": _FORMATS.get(field(schema, "format", str)),
    }
    for keyword in filter(schema.__contains__, wanted):
        pattern = wanted[keyword]
        if pattern is not None and terminal_compiles(limit := as_terminal(pattern)):
            limits.append(limit)
        else:
            lark.unenforced.add(keyword)
    return lark.terminal(" & ".join(limits))
