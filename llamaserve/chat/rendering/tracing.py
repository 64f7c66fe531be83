"""Finds out which messages a template leaves out of a prompt.

A search for a message's own text often can't tell: templates trim and escape it, and a short one occurs by chance. Then
a copy of the conversation is rendered, with a number before and after each text. Digits survive whatever keeps the
text.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.sandbox import Template, TemplateFailed
from llamaserve.core.requests import ChatRequest, Message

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


def lost_messages(template: Template, quirks: Quirks, request: ChatRequest) -> list[int]:
    """Renders a marked copy of a conversation. Returns the indexes of the messages that are missing or cut."""
    number = "9" + "".join(secrets.choice("012345678") for _ in range(11))
    messages = list(request.messages)
    marks = {i: (f"{number}{i:08}0", f"{number}{i:08}1") for i, m in enumerate(messages) if m.content.strip()}
    for index, (start, end) in marks.items():
        messages[index] = replace(messages[index], content=start + messages[index].content + end)
    try:
        prompt = quirks.render(template, replace(request, messages=tuple(messages)))
    except TemplateFailed:
        return []  # it takes only certain texts, so it has read them
    if re.search(rf"""type['"]: ?['"]text['"], ?['"]text['"]: ?['"]{number}""", prompt):
        return list(marks)  # it printed a list of content parts, in place of the text in it
    found = set(re.findall(rf"{number}[0-9]{{9}}", prompt))
    lost = []
    for index, ends in marks.items():
        # Templates cut the reasoning out of an earlier reply, and one of its ends may go with that.
        n_needed = 1 if messages[index].role == "assistant" else 2
        if len(found.intersection(ends)) < n_needed:
            lost.append(index)
    return lost
