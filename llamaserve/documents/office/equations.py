"""Writes Word's equations on one line, as a calculator takes them. Their bare text would turn a half into 12."""

from xml.etree.ElementTree import Element

from llamaserve.documents.office.package import value

_PREFIXES = {"sup": "^", "sub": "_", "lim": "_", "den": "/", "num": "", "deg": ""}
_SEPARATORS = {"func": " ", "mr": ", ", "m": "; ", "eqArr": "; "}
_BRACKETS = {"begChr": "(", "sepChr": "|", "endChr": ")"}


def read_equation(element: Element) -> str:
    if element.tag == "t":
        return element.text or ""
    parts = [read_equation(child) for child in element if not child.tag.endswith("Pr")]
    text = "".join(parts)
    match element.tag:
        case tag if tag in _PREFIXES:
            return text and _PREFIXES[tag] + (text if len(text) == 1 else f"({text})")
        case "d":
            opening, separator, closing = (_bracket(element, *each) for each in _BRACKETS.items())
            return opening + separator.join(parts) + closing
        case "rad":
            degree, radicand = "".join(parts[:-1]), parts[-1]
            return f"root({degree}, {radicand})" if degree else f"√({radicand})"
        case "nary":
            return f"{value(element, 'naryPr/chr') or '∫'}{''.join(parts[:-1])} {parts[-1]}"
        case "acc":
            return text + (value(element, "accPr/chr") or "\u0302")
        case "f":
            return f"({text})"
    return _SEPARATORS.get(element.tag, "").join(parts)


def _bracket(element: Element, name: str, default: str) -> str:
    given = value(element, f"dPr/{name}")
    return default if given is None else given
