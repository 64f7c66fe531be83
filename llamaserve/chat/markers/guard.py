"""Tells the markers that a template writes from those that arrive in a conversation, which must stay text.

Wherever a marker could start in the conversation's text, a random number goes in front of it. The number passes
through whatever the template does, and shows afterwards where that text ended up. So a marker stays text even when
the template pieces it together, by joining two messages or by cutting a tag out of the middle.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any

from llamaserve.chat.markers.patterns import any_of, token_texts
from llamaserve.chat.markers.turn_markers import TurnMarkers
from llamaserve.chat.rendering.quirks import as_object
from llamaserve.core.errors import LimitExceeded
from llamaserve.core.jobs import Verbatim
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import ChatRequest, Message, RawPrompt, Tool, ToolCall

Part = str | int | Verbatim | Picture

MOST_STARTS = 500_000  # bounds the memory that numbering takes

# Apps send these back in earlier replies, where templates look for them. They open no turn.
_THINK_TAGS = frozenset({"<think>", "</think>"})


class MarkerGuard:
    def __init__(self, vocabulary: VocabularyInfo, turns: TurnMarkers, reasoning_tags: Iterable[str] = ()) -> None:
        self._reasoning_tags = tuple(reasoning_tags)
        tokens = [vocabulary.special[text] for text in token_texts(vocabulary)]
        self._mistyped = {t.text: t.id for t in tokens if t.type == "normal" and t.text in turns.written}
        around_turns = {*turns.frame, *turns.ends}
        guarded = {t.text for t in tokens if t.type == "control" or t.text in around_turns} | {*self._mistyped}
        self._guarded = guarded - _THINK_TAGS
        self._marker = re.compile(any_of([*self._guarded, *self._mistyped]))
        self._could_start = re.compile(_start_of(self._guarded, sought=turns.written - self._guarded))

    def number(self, request: ChatRequest) -> tuple[ChatRequest, str]:
        """The request with a new number in its texts, and the number."""
        numbering = _Numbering(self._could_start)
        shown = ("messages", "tools", "required_tool", "schema", "documents", "reasoning_effort", "template_variables")
        numbered = replace(request, **{name: numbering.of(getattr(request, name)) for name in shown})
        messages = tuple(self._with_own_tags(message, numbering.number) for message in numbered.messages)
        return replace(numbered, messages=messages), numbering.number

    def _with_own_tags(self, message: Message, number: str) -> Message:
        """A system prompt teaches the model its reasoning tags, and its earlier replies have them."""
        content = message.content
        for tag in self._reasoning_tags if message.role not in ("user", "tool") else ():
            content = content.replace(number + tag, tag)
        return message if content == message.content else replace(message, content=content)

    def split(self, rendered: str, number: str) -> tuple[Part, ...]:
        pieces = rendered.split(number)
        foreign = set(accumulate(map(len, pieces[:-1])))
        return tuple(self._parts("".join(pieces), foreign))

    def as_text(self, text: str) -> tuple[Part, ...]:
        """The parts of a text that no template wrote."""
        numbering = _Numbering(self._could_start)
        return self.split(numbering.of(text), numbering.number)

    def as_written(self, parts: RawPrompt) -> Iterator[Part]:
        """The parts of a raw prompt, whose markers count even where the vocabulary mistypes them."""
        for part in parts:
            yield from self._parts(part, set()) if isinstance(part, str) and self._mistyped else [part]

    def _parts(self, text: str, foreign: set[int]) -> Iterator[Part]:
        done = 0
        for found in self._marker.finditer(text):
            part: Part
            if found[0] in self._guarded and found.start() in foreign:
                part = Verbatim(found[0])
            elif found[0] in self._mistyped:
                part = self._mistyped[found[0]]
            else:
                continue
            if found.start() > done:
                yield text[done : found.start()]
            yield part
            done = found.end()
        if done < len(text):
            yield text[done:]


class _Numbering:
    def __init__(self, could_start: re.Pattern[str]) -> None:
        # Digits survive escaping and changes of case. The one 9 keeps the number from overlapping itself.
        self.number = "9" + "".join(secrets.choice("012345678") for _ in range(15))
        self._could_start = could_start
        self._count = 0

    def of(self, value: Any) -> Any:
        of = self.of
        match value:
            case str():
                return self._could_start.sub(self._before, value)
            case list() | tuple():
                return type(value)(map(of, value))
            case Mapping():
                return {of(key): of(item) for key, item in value.items()}
            case Message() | Tool():
                return replace(value, **{f.name: of(getattr(value, f.name)) for f in fields(value) if f.name != "role"})
            case ToolCall():  # its arguments are parsed first, since JSON can spell a marker with escapes
                arguments = json.dumps(of(as_object(value.arguments)), ensure_ascii=False)
                return replace(value, id=of(value.id), name=of(value.name), arguments=arguments)
        return value

    def _before(self, found: re.Match[str]) -> str:
        self._count += 1
        if self._count > MOST_STARTS:
            raise LimitExceeded(
                f"The prompt is too long: it has more than {MOST_STARTS} tags or markers. Send less of it.", "messages"
            )
        return self.number + found[0]


def _start_of(markers: set[str], sought: frozenset[str]) -> str:
    """A pattern for a character that could start a marker, except in the tags that the template looks for."""
    # Two letters would turn up in the names that templates look up, so a marker that starts with one must be whole.
    heads = [marker if marker[0].isalnum() else marker[:2] for marker in markers]
    cut_short = [marker[0] for marker in markers if not marker[0].isalnum()]
    here = rf"(?={any_of(markers)})|(?={any_of(heads)}|{any_of(cut_short)}\s*+\Z)(?!{any_of(sought)})"
    # Starting with the character, and looking back from it, lets the search skip ordinary text at full speed.
    return rf"{any_of(marker[0] for marker in markers)}(?<=(?:{here})(?s:.))"
