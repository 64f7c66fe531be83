"""Translates a schema's `pattern`, which is a JavaScript regex, and its `format` into regexes for a grammar."""

import re

_MAX_REPEATS = 2000  # llguidance's time grows with their square, and other replies would wait for it

_ATOM = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\]){0,2000}\]|\(\?<?[=!]|.")
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}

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
# For the places where llguidance does not know formats: keys, and strings without quotes.
FORMAT_PATTERNS = {name: f"^{pattern}$" for name, pattern in _FORMATS.items()}


def is_too_long(pattern: str) -> bool:
    return sum(map(pattern.count, "?*{")) > _MAX_REPEATS


def without_assertions(pattern: str) -> str:
    """Returns the pattern without look-around and word boundaries. It still matches all that it did."""
    kept, depth = [], 0
    for atom in _ATOM.findall(pattern):
        if depth:  # inside a look-around
            if atom.startswith("("):
                depth += 1
            elif atom == ")":
                depth -= 1
        elif atom.startswith("(?"):
            depth = 1
        elif atom not in (r"\b", r"\B"):
            kept.append(atom)
    return "".join(kept)


def as_terminal(pattern: str) -> str:
    """Returns the pattern as a Lark terminal. That matches whole texts, so an end without an anchor is padded."""
    atoms = _ATOM.findall(pattern)
    start = "" if "^" in atoms else "(?s:.*)"
    end = "" if "$" in atoms else "(?s:.*)"
    body = "".join(atom for atom in atoms if atom not in ("^", "$"))
    body = re.sub(r"(?s)\\.|[/\n]", lambda found: _ASCII_CLASSES.get(found[0], found[0]), body)
    return f"/{start}(?:{body}){end}/"
