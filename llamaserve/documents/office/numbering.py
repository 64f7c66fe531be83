"""Works out the numbers of Word's lists and headings. The file stores only their rules, and a contract cites them."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element

from llamaserve.documents.office.package import Part, is_on, value

_NUMERALS = "M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I"
_WORTHS = 1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1
_MOST_SPELLED = 4000  # a larger number is written in digits


class Numbering:
    def __init__(self, document: Part) -> None:
        roots = [part.root for part in document.related("numbering")]
        self._lists = {each.get("numId"): each for root in roots for each in root.iterfind("num")}
        self._rules = {each.get("abstractNumId"): each for root in roots for each in root.iterfind("abstractNum")}
        self._counts: defaultdict[Element, dict[int, int]] = defaultdict(dict)  # by rule, and then by level
        self._begun: set[tuple[str | None, int]] = set()

    def next_label(self, list_id: str | None, level: int) -> str:
        """Counts one more item of a list, and returns what stands before it, such as "2.1 " or "  - "."""
        rule = self._rule(list_id)
        if rule is None:
            return ""
        instance, counts = self._lists[list_id], self._counts[rule]

        def definition(level: int) -> Element | None:
            own = instance.find(f"lvlOverride[@ilvl='{level}']/lvl")
            return rule.find(f"lvl[@ilvl='{level}']") if own is None else own

        def number(level: int) -> int:
            return counts.get(level, int(value(definition(level), "start") or 0))

        restart = value(instance, f"lvlOverride[@ilvl='{level}']/startOverride")
        if restart and (list_id, level) not in self._begun:
            counts[level] = int(restart)
        else:
            counts[level] = number(level) + (level in counts)
        self._begun.add((list_id, level))
        self._counts[rule] = counts = {above: number(above) for above in range(level + 1)}  # deeper levels start again

        def spell(placeholder: re.Match[str]) -> str:
            named = int(placeholder[1]) - 1
            return _spell(
                number(named), None if is_on(definition(level), "isLgl") else value(definition(named), "numFmt")
            )

        is_bullet = value(definition(level), "numFmt") == "bullet"
        label = "-" if is_bullet else re.sub(r"%(\d)", spell, value(definition(level), "lvlText") or "")
        return label.strip() and f"{'  ' * level}{label} "

    def _rule(self, list_id: str | None) -> Element | None:
        """Returns the definition of a list's levels, which may be that of a list style."""
        rule = self._rules.get(value(self._lists.get(list_id), "abstractNumId"))
        style = value(rule, "numStyleLink")
        return next((each for each in self._rules.values() if style and value(each, "styleLink") == style), rule)


def _spell(number: int, form: str | None) -> str:
    if form == "none":
        return ""
    if form == "decimalZero":
        return f"{number:02}"
    if not 0 < number < _MOST_SPELLED or form not in ("lowerLetter", "upperLetter", "lowerRoman", "upperRoman"):
        return str(number)
    if form.endswith("Letter"):
        repeats, letter = divmod(number - 1, 26)
        text = chr(ord("A") + letter) * (repeats + 1)
    else:
        text = ""
        for worth, numeral in zip(_WORTHS, _NUMERALS, strict=True):
            count, number = divmod(number, worth)
            text += numeral * count
    return text.lower() if form.startswith("lower") else text
