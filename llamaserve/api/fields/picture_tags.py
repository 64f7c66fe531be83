"""Puts the `images` of an Ollama request where its text has their tags."""

import re
from collections import deque
from collections.abc import Sequence

from llamaserve.api.fields.content import Piece
from llamaserve.core.pictures import Picture

_TAG = "[img]"
_NUMBERED_TAG = re.compile(r"(\[img-[0-9]+\])")


def with_pictures_at_tags(pieces: Sequence[Piece], images: Sequence[str]) -> list[Piece]:
    """Returns the pieces with a picture in place of each `[img]`. Spare pictures go first, and spare tags stay text."""
    waiting = deque(map(Picture, images))
    placed: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, Picture):
            placed.append(piece)
            continue
        first, *others = piece.split(_TAG, len(waiting))
        placed.append(first)
        for text in others:
            placed += waiting.popleft(), text
    return [*waiting, *placed]


def raw_prompt_with_pictures(prompt: str, images: Sequence[str]) -> list[Piece]:
    """Returns a raw prompt's pieces. There a tag may also name its picture, from `[img-0]`."""
    by_tag = {f"[img-{number}]": image for number, image in enumerate(images)}
    parts = _NUMBERED_TAG.split(prompt) if images else [prompt]
    named = by_tag.keys() & parts
    if not named:
        return with_pictures_at_tags([prompt], images)
    pieces = [Picture(by_tag[part]) if part in by_tag else part for part in parts]
    return with_pictures_at_tags(pieces, [image for tag, image in by_tag.items() if tag not in named])
