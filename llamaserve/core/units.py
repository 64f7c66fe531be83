"""Parses and formats sizes, counts and times as people write them."""

import re
from collections.abc import Mapping

_AMOUNT = r"(\d{1,19}(?:\.\d*)?(?:e\+?\d{1,2})?|\.\d+)\s*([a-z]*)"
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_]\d{3})+")
_BYTES = (
    {"": 1, "b": 1}
    | {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", start=1)}
    | {prefix + end: 1024**power for power, prefix in enumerate("kmgt", start=1) for end in ("", "i", "ib")}
)
_TOKENS = {"": 1, "k": 1024, "m": 1024**2}
_SECONDS = (
    dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1)
    | dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60)
    | dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600)
    | dict.fromkeys(("d", "day", "days"), 86400)
    | {"ms": 0.001}
)


def parse_size(text: str) -> int:
    """Returns the size in bytes. `6GiB` and `6G` count in 1024s, and `6GB` in 1000s."""
    size = _parse_amount(text, _BYTES)
    if size is None:
        raise ValueError("expected a size such as 6GiB or 500MB")
    return round(size)


def parse_count(text: str) -> int:
    """Returns a number of tokens, where `8k` is 8192."""
    count = _parse_amount(text, _TOKENS)
    if count is None or count % 1:
        raise ValueError("expected a whole number such as 4096 or 8k")
    return int(count)


def parse_duration(text: str) -> float:
    """Returns the seconds in `90`, `10m` or `1h30m`. `1h30` is refused, since its last unit is unclear."""
    parts = [_parse_amount(part, _SECONDS) for part in re.split(r"(?<=[a-df-z])\s*(?=\d)", text.strip().lower())]
    if None in parts or (len(parts) > 1 and text.strip()[-1].isdigit()):
        raise ValueError("expected a time such as 90s, 10m or 1h30m")
    return float(sum(filter(None, parts)))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def _parse_amount(text: str, units: Mapping[str, float]) -> float | None:
    """Returns the number times its unit, or None if the text is not a number with one of these units."""
    text = text.strip().lower()
    if _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", text)
    match = re.fullmatch(_AMOUNT, text)
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def format_duration(seconds: float) -> str:
    """Returns a text such as "40 s" or "3 min"."""
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{max(0, seconds):.0f} s"
