"""Tells the markers that a template writes from those that arrive in a conversation, which must stay text.

Wherever a marker could start in the conversation's text, a random number goes in front of it. The number passes
through whatever the template does, and shows afterwards where that text ended up. So a marker stays text even when
the template pieces it together, by joining two messages or by cutting a tag out of the middle.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from llamaserve.chat.habits import as_object
from llamaserve.chat.markers import any_of, token_texts
from llamaserve.chat.turn_markers import TurnMarkers
from llamaserve.core.model_info import VocabularyInfo
from llamaserve.core.prompt import Verbatim
from llamaserve.core.requests import ChatRequest, Message, Tool, ToolCall

Part = str | int | Verbatim

# Apps send these back in earlier replies, where templates look for them. They open no turn.
_THINK_TAGS = frozenset({"<think>", "</think>"})


class Shield:
    def __init__(self, vocabulary: VocabularyInfo, turns: TurnMarkers) -> None:
        tokens = [vocabulary.special[text] for text in token_texts(vocabulary)]
        self._mistyped = {t.text: t.id for t in tokens if t.type == "normal" and t.text in turns.written}
        around_turns = {*turns.frame, *turns.ends}
        guarded = {t.text for t in tokens if t.type == "control" or t.text in around_turns} | {*self._mistyped}
        self._guarded = guarded - _THINK_TAGS
        self._marker = re.compile(any_of([*self._guarded, *self._mistyped]))
        self._could_start = re.compile(_start_of(self._guarded, sought=turns.written - self._guarded))

    def number(self, request: ChatRequest) -> tuple[ChatRequest, str]:
        """The request with a new number in its texts, and the number."""
        # Digits survive escaping and changes of case. The one 9 keeps the number from overlapping itself.
        number = "9" + "".join(secrets.choice("012345678") for _ in range(15))
        shown = ("messages", "tools", "required_tool", "reasoning_effort", "template_variables")
        return replace(request, **{name: self._numbered(getattr(request, name), number) for name in shown}), number

    def split(self, rendered: str, number: str) -> tuple[Part, ...]:
        pieces = rendered.split(number)
        foreign = set(accumulate(map(len, pieces[:-1])))
        return tuple(self._parts("".join(pieces), foreign.__contains__))

    def as_text(self, text: str) -> tuple[Part, ...]:
        """The parts of a text that no template wrote."""
        return tuple(self._parts(text, lambda _: True))

    def _numbered(self, value: Any, number: str) -> Any:
        def inner(item: Any) -> Any:
            return self._numbered(item, number)

        match value:
            case str():
                return self._could_start.sub(number, value)
            case list() | tuple():
                return type(value)(map(inner, value))
            case Mapping():
                return {inner(key): inner(item) for key, item in value.items()}
            case Message(role, content, reasoning, calls, call_id, name):
                return Message(role, inner(content), inner(reasoning), inner(calls), inner(call_id), inner(name))
            case ToolCall(call_id, name, arguments):
                # JSON can spell a marker with escapes.
                return ToolCall(
                    inner(call_id), inner(name), json.dumps(inner(as_object(arguments)), ensure_ascii=False)
                )
            case Tool(name, description, parameters):
                return Tool(inner(name), inner(description), inner(parameters))
        return value

    def _parts(self, text: str, is_foreign: Callable[[int], bool]) -> Iterator[Part]:
        done = 0
        for found in self._marker.finditer(text):
            part: Part
            if found[0] in self._guarded and is_foreign(found.start()):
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


def _start_of(markers: set[str], sought: frozenset[str]) -> str:
    """A pattern for the place before a marker's first characters, except in the tags that the template looks for."""
    # Two letters would turn up in the names that templates look up, so a marker that starts with one must be whole.
    heads = [marker if marker[0].isalnum() else marker[:2] for marker in markers]
    cut_short = [marker[0] for marker in markers if not marker[0].isalnum()]
    return rf"(?={any_of(markers)})|(?={any_of(heads)}|{any_of(cut_short)}\s*+\Z)(?!{any_of(sought)})"
