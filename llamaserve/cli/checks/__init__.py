"""What `doctor` checks. A `check_` function gathers facts, and a `judge_` function makes findings of given ones."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "note", "fault"]
    topic: str
    message: str
    lines: tuple[str, ...] = ()  # the fix, as lines for the model's catalog entry
