"""Writes a cell's value with all its digits, and with the part of its number format that carries meaning."""

import re
from datetime import datetime, time, timedelta
from functools import cache

from openpyxl.utils.escape import unescape

from llamaserve.core.text import join_surrogates

_DIGITS = 15  # Excel keeps no more, so 0.1 + 0.2 is 0.3
# A format's currency, quoted text, escaped or currency character, or else what only pads or colours the number.
_LITERAL = re.compile(r'\[\$([^\]-]*)[^\]]*\]|"([^"]*)"|\\(.)|([$£€¥₹₩])|[_*].|\[[^\]]*\]')


def cell_text(value: object, number_format: str) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, number_format)
        case datetime():
            return value.isoformat(" ").removesuffix(":00").removesuffix(" 00:00")
        case time():
            return value.isoformat().removesuffix(":00")
        case timedelta():
            minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
            return f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return "\n".join(join_surrogates(unescape(str(value))).splitlines())


def _number(number: float, number_format: str) -> str:
    before, digits, after = _split_format(number_format)
    if "%" in digits:
        return f"{number * 100:.{_DIGITS}g}%"
    text = f"{abs(number):.{_DIGITS}g}" if isinstance(number, float) else str(abs(number))
    if set(digits) <= set("0- ") and text.isdigit():  # as for a postcode
        text = text.zfill(digits.count("0"))
    if digits.rstrip().endswith(","):  # it is shown in thousands, which its unit names
        after = ""
    return f"{'-' * (number < 0)}{before}{text}{after}".strip()


@cache
def _split_format(number_format: str) -> tuple[str, str, str]:
    """Returns the text before a positive number, the pattern of its digits, and the text after it."""
    section = number_format.partition(";")[0]
    placeholders = _LITERAL.sub(lambda found: "\0" * len(found[0]), section)
    digits = re.search(r"[0#?].*[0#?,]|[0#?]|General", placeholders)
    if not digits:
        return "", "", ""

    def literals(text: str) -> str:
        return "".join("".join(groups) for groups in _LITERAL.findall(text))

    return literals(section[: digits.start()]), placeholders.replace("\0", ""), literals(section[digits.end() :])
