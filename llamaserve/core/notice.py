from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Notice:
    """Something the user should know about a reply or a model: one entry of a reply's `warnings`."""

    code: str
    message: str
