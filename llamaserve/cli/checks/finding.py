from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "fault"]
    topic: str
    message: str
    lines: tuple[str, ...] = ()  # for the model's catalog entry
