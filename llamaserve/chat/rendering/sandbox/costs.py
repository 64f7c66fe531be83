"""What a template may call, and the size of each result that can be far larger than what went in.

Nothing can interrupt a call into C, so its cost is worked out before it starts.
"""

import re
from collections.abc import Callable, Mapping
from string import Formatter
from types import MappingProxyType
from typing import Any

from llamaserve.chat.rendering.sandbox.meter import Meter

Cost = Callable[..., int]  # takes the meter, then the call's own arguments

_STEPS_PER_CHARACTER = 256  # a step of a search is far cheaper than a character kept
_PERCENT_WIDTHS = re.compile(r"[%)][-+ #0]*+(\*|\d*)(?:\.(\*|\d*))?")


def _padded(_: Meter, value: object, width: int = 0, *fill: str) -> int:
    return width


def _replaced(_: Meter, s: object, old: object, new: object, count: int | None = None) -> int:
    return str(s).count(str(old)) * len(str(new))


def _searched(_: Meter, value: object, chars: object = "", *rest: object, sep: object = "", **options: object) -> int:
    return len(str(value)) * len(str(chars or sep)) // _STEPS_PER_CHARACTER


def _joined(_: Meter, value: Any, d: object = "", attribute: object = None) -> int:
    return len(value) * len(str(d))


def _indented(_: Meter, s: str, width: int | str = 4, first: bool = False, blank: bool = False) -> int:
    return (len(s.splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _summed(meter: Meter, iterable: Any, attribute: object = None, start: object = 0) -> int:
    return 0 if isinstance(start, (int, float)) else len(iterable) * meter.weigh([iterable, start])


def _percent(meter: Meter, value: object, *values: object, **named: object) -> int:
    widths = [width for spec in _PERCENT_WIDTHS.findall(str(value)) for width in spec if width]
    if "*" in widths:
        raise ValueError("a format's width must be a fixed number")
    return str(value).count("%") * meter.weigh([values, named]) + sum(map(int, widths))


def _braces(meter: Meter, text: str, /, *values: object, **named: object) -> int:
    specs = [spec for _, _, spec, _ in Formatter().parse(text) if spec]
    if any("{" in spec for spec in specs):
        raise ValueError("a format's width must be a fixed number")
    widths = [int(width) for spec in specs for width in re.findall(r"\d+", spec)]
    return text.count("{") * meter.weigh([values, named]) + sum(widths)


def operator_cost(meter: Meter, operator: str, left: Any, right: Any) -> int:
    if operator == "+":
        return 0  # at most doubles, so the result is checked instead
    if operator == "*":
        sequence, times = (right, left) if isinstance(left, int) else (left, right)
        return int(len(sequence) * times) if isinstance(sequence, (str, list, tuple)) else 0
    if operator == "**" and isinstance(left, int) and isinstance(right, int):
        return left.bit_length() * right
    if operator == "%" and isinstance(left, str):
        return _percent(meter, left, right)
    return meter.weigh(left) + meter.weigh(right)


def _linear(names: str) -> dict[str, Cost | None]:
    return dict.fromkeys(names.split())


# These never look inside their value, and templates call them on the whole conversation for each message.
SHALLOW_FILTERS = frozenset({"count", "d", "default", "first", "items", "last", "length", "list", "reverse"})
DEEP_TESTS = frozenset(
    {"in", "eq", "equalto", "==", "ne", "!=", "lt", "lessthan", "<", "le", "<=", "gt", "greaterthan", ">", "ge", ">="}
    | {"lower", "upper", "filter", "test"}
)

FILTERS: Mapping[str, Cost | None] = MappingProxyType(
    _linear("abs attr capitalize dictsort e escape float forceescape groupby int lower map max min random reject")
    | _linear("rejectattr safe select selectattr sort string title tojson truncate unique upper urlencode wordcount")
    | {
        "batch": lambda _, value, linecount, fill_with=None: linecount,
        "center": _padded,
        "format": _percent,
        "indent": _indented,
        "join": _joined,
        "replace": _replaced,
        "round": lambda _, value, precision=0, method="": precision**2,
        "slice": lambda _, value, slices, fill_with=None: slices,
        "sum": _summed,
        "trim": _searched,
    }
)

STRING_METHODS: Mapping[str, Cost | None] = MappingProxyType(
    _linear("capitalize casefold count endswith find index isalnum isalpha isascii isdecimal isdigit isidentifier")
    | _linear("islower isnumeric isspace istitle isupper lower partition removeprefix removesuffix split splitlines")
    | _linear("startswith swapcase title upper")
    | dict.fromkeys(["center", "ljust", "rjust", "zfill"], _padded)
    | dict.fromkeys(["strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"], _searched)
    | {"format": _braces, "join": lambda meter, text, items: _joined(meter, items, text), "replace": _replaced}
)
DICT_METHODS = frozenset({"copy", "get", "items", "keys", "values"})
LIST_SEARCHES = frozenset({"count", "index"})
LIST_EDITS = frozenset({"append", "pop"})  # Transformers forbids these, but templates written for llama.cpp use them
