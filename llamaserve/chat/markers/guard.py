"""Tells the markers that a template writes from those that arrive in a conversation, which must stay text.

Wherever a marker could start in the conversation's text, a nonce (a random number) goes in front of it. The nonce
passes through whatever the template does, and shows afterwards where that text ended up. So a marker stays text even
when the template pieces it together, by joining two messages or by cutting a tag out of the middle.
"""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any

from llamaserve.chat.markers.search import any_of, marker_token_texts
from llamaserve.chat.markers.turn_markers import TurnMarkers
from llamaserve.chat.rendering.quirks import parse_arguments
from llamaserve.core.errors import LimitExceeded
from llamaserve.core.jobs import Verbatim
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import ChatRequest, Message, RawPrompt, Tool, ToolCall

Part = str | int | Verbatim | Picture

_MAX_MARKER_STARTS = 500_000  # bounds the memory that the nonces take; chosen by hand

# Apps send these back in earlier replies, where templates look for them. They open no turn.
_THINK_TAGS = frozenset({"<think>", "</think>"})


class MarkerGuard:
    """Splits text into the parts of a prompt, so that only the template's own markers become special tokens."""

    def __init__(self, vocabulary: VocabularyInfo, turns: TurnMarkers, reasoning_tags: Iterable[str] = ()) -> None:
        self._reasoning_tags = tuple(reasoning_tags)
        tokens = [vocabulary.special[text] for text in marker_token_texts(vocabulary)]
        # Markers that the vocabulary types as ordinary tokens, which the tokenizer would not match whole.
        self._mistyped = {t.text: t.id for t in tokens if t.type == "normal" and t.text in turns.written}
        around_turns = {*turns.frame, *turns.ends}
        guarded = {t.text for t in tokens if t.type == "control" or t.text in around_turns} | {*self._mistyped}
        self._guarded = guarded - _THINK_TAGS
        self._marker = re.compile(any_of([*self._guarded, *self._mistyped]))
        self._could_start = re.compile(_marker_start_regex(self._guarded, template_tags=turns.written - self._guarded))

    def insert_nonce(self, request: ChatRequest) -> tuple[ChatRequest, str]:
        """Returns the request with a new nonce wherever a marker could start in its texts, and that nonce."""
        inserter = _NonceInserter(self._could_start)
        shown = ("messages", "tools", "required_tool", "schema", "documents", "reasoning_effort", "template_variables")
        tagged = replace(request, **{name: inserter.insert(getattr(request, name)) for name in shown})
        messages = tuple(self._restore_reasoning_tags(message, inserter.nonce) for message in tagged.messages)
        return replace(tagged, messages=messages), inserter.nonce

    def _restore_reasoning_tags(self, message: Message, nonce: str) -> Message:
        """Takes the nonce off the reasoning tags of a system or assistant message, where they are meant as tags."""
        if message.role in ("user", "tool"):
            return message
        content = message.content
        for tag in self._reasoning_tags:
            content = content.replace(nonce + tag, tag)
        return message if content == message.content else replace(message, content=content)

    def split(self, rendered: str, nonce: str) -> tuple[Part, ...]:
        """Removes the nonces from a rendered prompt, and returns its parts. A marker that had one stays text."""
        pieces = rendered.split(nonce)
        nonce_positions = set(accumulate(map(len, pieces[:-1])))
        return tuple(self._split_at_markers("".join(pieces), nonce_positions))

    def as_text(self, text: str) -> tuple[Part, ...]:
        """Returns the parts of a text that no template wrote, in which every marker stays text."""
        inserter = _NonceInserter(self._could_start)
        return self.split(inserter.insert(text), inserter.nonce)

    def as_written(self, parts: RawPrompt) -> Iterator[Part]:
        """Yields the parts of a raw prompt, whose markers count even where the vocabulary mistypes them."""
        for part in parts:
            yield from self._split_at_markers(part, set()) if isinstance(part, str) and self._mistyped else [part]

    def _split_at_markers(self, text: str, nonce_positions: set[int]) -> Iterator[Part]:
        """Yields text, a `Verbatim` for each marker that had a nonce, and a token id for each mistyped one."""
        done = 0
        for found in self._marker.finditer(text):
            part: Part
            if found[0] in self._guarded and found.start() in nonce_positions:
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


class _NonceInserter:
    def __init__(self, could_start: re.Pattern[str]) -> None:
        # Digits survive escaping and changes of case. The one 9 keeps the nonce from overlapping itself.
        self.nonce = "9" + "".join(secrets.choice("012345678") for _ in range(15))
        self._could_start = could_start
        self._count = 0

    def insert(self, value: Any) -> Any:
        """Returns a copy of a value, with the nonce inserted in every string inside it."""
        match value:
            case str():
                return self._could_start.sub(self._prefix_match, value)
            case list() | tuple():
                return type(value)(map(self.insert, value))
            case Mapping():
                return {self.insert(key): self.insert(item) for key, item in value.items()}
            case Message() | Tool():
                return replace(
                    value, **{f.name: self.insert(getattr(value, f.name)) for f in fields(value) if f.name != "role"}
                )
            case ToolCall():  # its arguments are parsed first, since JSON can spell a marker with escapes
                arguments = json.dumps(self.insert(parse_arguments(value.arguments)), ensure_ascii=False)
                return replace(value, id=self.insert(value.id), name=self.insert(value.name), arguments=arguments)
        return value

    def _prefix_match(self, found: re.Match[str]) -> str:
        self._count += 1
        if self._count > _MAX_MARKER_STARTS:
            raise LimitExceeded(
                f"The prompt is too long: it has more than {_MAX_MARKER_STARTS} tags or markers. Send less of it.",
                "messages",
            )
        return self.nonce + found[0]


def _marker_start_regex(markers: set[str], template_tags: frozenset[str]) -> str:
    """Returns a regex for a character that could start a marker, except in tags that the template looks for."""
    # Two letters would turn up in the names that templates look up, so a marker that starts with one must be whole.
    heads = [marker if marker[0].isalnum() else marker[:2] for marker in markers]
    cut_short = [marker[0] for marker in markers if not marker[0].isalnum()]
    here = rf"(?={any_of(markers)})|(?={any_of(heads)}|{any_of(cut_short)}\s*+\Z)(?!{any_of(template_tags)})"
    # Starting with the character, and looking back from it, lets the search skip ordinary text at full speed.
    return rf"{any_of(marker[0] for marker in markers)}(?<=(?:{here})(?s:.))"
