"""Finds out which messages a template leaves out of a prompt.

A search for a message's own text often can't tell: templates trim and escape it, and a short one occurs by chance. Then
a copy of the conversation is rendered, with a number before and after each text. Digits survive whatever keeps the
text.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from llamaserve.core.requests import Message

_MIN_DISTINCTIVE_LENGTH = 16  # chosen by hand: a template does not write so long a text by chance


def plainly_shows_all(prompt: str, messages: Sequence[Message]) -> bool:
    """Returns True if a search alone proves that the prompt has every message's text, which saves a second render."""
    position = 0
    beside_text = ""  # the latest reply's reasoning and arguments, which a later message may well repeat
    for message in messages:
        if message.role == "assistant":
            beside_text = message.reasoning + "".join(call.arguments for call in message.calls)
        text = message.content.strip()
        if not text:
            continue
        start = prompt.find(text, position)
        if start < 0 or len(text) < _MIN_DISTINCTIVE_LENGTH or text in beside_text:
            return False
        position = start + len(text)
    return True


class TracedMessages:
    """A copy of a conversation with a mark at each end of every text."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._number = "9" + "".join(secrets.choice("012345678") for _ in range(11))
        self.messages = [
            replace(message, content=self._mark(index, 0) + message.content + self._mark(index, 1))
            if message.content.strip()
            else message
            for index, message in enumerate(messages)
        ]

    def lost_in(self, prompt: str) -> list[int]:
        """Returns the indexes of the messages that the prompt lacks, or has only a part of."""
        found = set(re.findall(rf"{self._number}[0-9]{{9}}", prompt))
        lost = []
        for index, message in enumerate(self.messages):
            ends = [self._mark(index, end) in found for end in (0, 1)]
            # Templates cut the reasoning out of an earlier reply, and one of its ends may go with that.
            is_shown = any(ends) if message.role == "assistant" else all(ends)
            if message.content.strip() and not is_shown:
                lost.append(index)
        return lost

    def has_raw_parts(self, prompt: str) -> bool:
        """Returns whether the template printed a list of content parts, in place of the text in it."""
        return bool(re.search(rf"""type['"]: ?['"]text['"], ?['"]text['"]: ?['"]{self._number}""", prompt))

    def _mark(self, index: int, end: int) -> str:
        return f"{self._number}{index:08}{end}"
