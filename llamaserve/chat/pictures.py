"""Puts a conversation's pictures where their marks came out of the template."""

import re
from collections.abc import Iterable, Sequence

from llamaserve.chat.markers.guard import Part
from llamaserve.core.events import Notice
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import Message


def with_pictures(parts: Sequence[Part], messages: Iterable[Message]) -> tuple[list[Part], tuple[Notice, ...]]:
    pictures = {picture.mark: picture for message in messages for picture in message.pictures}
    if not pictures:
        return [*parts], ()
    marks = re.compile(f"({'|'.join(pictures)})")
    placed: list[Part] = []
    for part in parts:
        placed += [pictures.get(text, text) for text in marks.split(part) if text] if isinstance(part, str) else [part]
    if not (lost := len(pictures) - len({part.mark for part in placed if isinstance(part, Picture)})):
        return placed, ()
    message = f"The chat template left out {lost} of the {len(pictures)} pictures, with the text around them."
    return placed, (Notice("ignored_content", message),)
