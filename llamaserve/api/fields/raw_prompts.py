"""Prompts without a template: text, token ids, a mix of the two, or a list of any of those."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from llamaserve.api.fields.body import Items
from llamaserve.service.service import Service

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Parts = Items[TokenId | str]
RawPrompts = str | Annotated[Items[TokenId | str | Parts], Field(min_length=1)]


def split_prompts(given: str | list[int | str | list[int | str]]) -> tuple[tuple[str | int, ...], ...]:
    """A flat list with a token id in it is one prompt; any other list holds a prompt an item."""
    if isinstance(given, str):
        return ((given,),)
    flat = tuple(item for item in given if not isinstance(item, list))
    if len(flat) == len(given) and any(isinstance(item, int) for item in flat):
        return (flat,)
    return tuple(tuple(item) if isinstance(item, list) else (item,) for item in given)


async def spell(service: Service, model: str | None, parts: Sequence[str | int]) -> str:
    tokens = [part for part in parts if isinstance(part, int)]
    pieces = iter(await service.pieces(model, tokens) if tokens else ())
    return b"".join(next(pieces) if isinstance(part, int) else part.encode(errors="replace") for part in parts).decode(
        errors="replace"
    )
