"""Prompts without a template: text, token ids, a mix of the two, or a list of any of those."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from llamaserve.api.fields.body import Items
from llamaserve.core.errors import ReplyTooLarge
from llamaserve.service.service import Service

TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Parts = Items[TokenId | str]
RawPrompts = str | Annotated[Items[TokenId | str | Parts], Field(min_length=1)]


def split_prompts(given: str | list[int | str | list[int | str]]) -> tuple[tuple[str | int, ...], ...]:
    """Returns each prompt as its parts. `[1, "a"]` is one prompt, while `["a", "b"]` and `[[1], [2]]` are two."""
    if isinstance(given, str):
        return ((given,),)
    flat = tuple(item for item in given if not isinstance(item, list))
    if len(flat) == len(given) and any(isinstance(item, int) for item in flat):
        return (flat,)
    return tuple(tuple(item) if isinstance(item, list) else (item,) for item in given)


async def detokenize_prompt(service: Service, model: str | None, parts: Sequence[str | int]) -> str:
    """Returns the text of a prompt that may mix text and token ids. It may be huge, so it is read on a thread."""
    limit = service.settings.max_reply
    tokens = await asyncio.to_thread(lambda: {part for part in parts if isinstance(part, int)})
    by_token = await service.detokenize(model, tokens) if tokens else {}

    def join() -> str:
        pieces = [by_token[part] if isinstance(part, int) else part.encode(errors="replace") for part in parts]
        if sum(map(len, pieces)) > limit:
            raise ReplyTooLarge(limit, "Send the tokens in parts")
        return b"".join(pieces).decode(errors="replace")

    return await asyncio.to_thread(join)
