"""JSON can spell half a character, as when an app cuts a string in the middle of an emoji. UTF-8 can't."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel


def mended(value: Any) -> Any:
    """A copy of a request, or of a part of one, with U+FFFD for each lone surrogate."""
    match value:
        case str():
            return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case int() | float() | None:
            return value
        case tuple() | list():
            return type(value)(map(mended, value))
        case Mapping():
            return {mended(key): mended(item) for key, item in value.items()}
        case BaseModel():
            return value.model_copy(update={name: mended(getattr(value, name)) for name in value.model_fields_set})
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return type(value)(
                **{field.name: mended(getattr(value, field.name)) for field in dataclasses.fields(value)}
            )
    return value
