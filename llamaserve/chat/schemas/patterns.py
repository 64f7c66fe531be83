"""A schema's `pattern`, which is JavaScript's, in the terms of a grammar."""

import re

MOST_REPEATS = 2000  # llguidance's time grows with their square, and other replies would wait for it

_ATOM = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\]){0,2000}\]|\(\?<?[=!]|.")
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}


def is_too_long(pattern: str) -> bool:
    return sum(map(pattern.count, "?*{")) > MOST_REPEATS


def without_assertions(pattern: str) -> str:
    """Without look-around and word boundaries. It still matches all that the pattern does."""
    kept, depth = [], 0
    for atom in _ATOM.findall(pattern):
        if depth:
            depth += atom.startswith("(") - (atom == ")")
        elif atom.startswith("(?"):
            depth = 1
        elif atom not in (r"\b", r"\B"):
            kept.append(atom)
    return "".join(kept)


def as_terminal(pattern: str) -> str:
    """Lark matches whole texts, so an end without an anchor is padded and the anchors themselves go."""
    atoms = _ATOM.findall(pattern)
    start, end = ("" if anchor in atoms else "(?s:.*)" for anchor in "^$")
    body = "".join(atom for atom in atoms if atom not in ("^", "$"))
    body = re.sub(r"(?s)\\.|[/\n]", lambda found: _ASCII_CLASSES.get(found[0], found[0]), body)
    return f"/{start}(?:{body}){end}/"
