"""Learns from probe conversations what a template writes between turns, and what it writes inside a reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from llamaserve.chat.markers.search import SHAPE, any_of, common_prefix, marker_token_texts
from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.probing import (
    ANSWER,
    CALL,
    CALL_2,
    CALLING,
    REASONING,
    RESULT,
    SYSTEM,
    SYSTEM_2,
    THINKING_ON,
    TOOL,
    USER,
    USER_2,
)
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.requests import ChatRequest, Message

_BARE_TAG = re.compile(r"<[a-z]+>")
_SHORTEST_CLOSER = 4  # anything shorter could be punctuation
_MAX_SEARCHED_LENGTH = 2**16  # of a probe's output that is searched for markers


@dataclass(frozen=True)
class TurnMarkers:
    """The markers that a template writes, sorted by where it writes them."""

    ends: tuple[str, ...] = ()  # close the assistant's turn, or open someone else's
    words: tuple[str, ...] = ()  # open a turn in a template that has no markers
    pads_answer: bool = False  # the space in "Assistant: Yes" is left for the model to write
    inside: frozenset[str] = frozenset()  # written within one reply
    frame: frozenset[str] = frozenset()  # all that is written around the messages of a plain conversation
    written: frozenset[str] = frozenset()  # all that the template is known to write


class MarkerProbe:
    """Renders short conversations, and looks for markers in the gaps between their messages' texts."""

    def __init__(self, renderer: Renderer, vocabulary: VocabularyInfo) -> None:
        self._renderer = renderer
        self._vocabulary = vocabulary
        self._pattern = re.compile(f"{any_of(marker_token_texts(vocabulary))}|{SHAPE}")
        self._written = set(self._pattern.findall(renderer.template.source))

    def run(self) -> TurnMarkers:
        before_user = _between(self._render([USER, ANSWER, USER_2]), ANSWER.content, USER_2.content)
        before_system = _between(self._render([USER, ANSWER, SYSTEM_2, USER_2]), ANSWER.content, SYSTEM_2.content)
        tail = self._text_after_answer(before_user)
        inside = self._markers_inside_replies(tail or before_user)
        ends = [marker for gap in (tail, before_user, before_system) for marker in self._leading_markers(gap, inside)]
        ends = ends or _plain_text_closer(tail)
        opened = _between(self._render([USER]), USER.content)
        words = [] if ends else self._role_words([before_user, before_system, opened])
        plain = self._render([SYSTEM, USER, ANSWER, USER_2])
        opening = self._leading_markers(_between(plain, "", SYSTEM.content), inside)
        ends += [marker for marker in opening if marker in self._vocabulary.special]
        ends += [marker for marker in self._markers_around_result() if marker not in inside]
        if not self._leading_markers(before_user, inside):
            ends += self._opener_with_role(before_user)
        return TurnMarkers(
            ends=tuple(dict.fromkeys(ends)),
            words=tuple(dict.fromkeys(words)),
            pads_answer=f"{USER.content}{opened} {ANSWER.content}" in plain,
            inside=frozenset(inside),
            frame=frozenset(self._pattern.findall(plain)),
            written=frozenset(self._written),
        )

    def _role_words(self, gaps: Sequence[str]) -> list[str]:
        """Returns the first line of each gap that has text but no marker, such as `User:`."""
        return [gap.strip().splitlines()[0].strip() for gap in gaps if gap.strip() and not self._pattern.findall(gap)]

    def _text_after_answer(self, before_user: str) -> str:
        """Returns what the template writes to close an assistant's turn."""
        closed = self._render([USER, ANSWER], opens_reply=False)
        tail = _between(closed, ANSWER.content)
        always_opens_a_reply = closed == self._render([USER, ANSWER])
        return common_prefix(tail, before_user) if always_opens_a_reply else tail

    def _markers_inside_replies(self, after_answer: str) -> set[str]:
        """Returns the markers that occur within one reply, around reasoning or calls, and so must not end it."""
        steps = self._renderer.quirks(with_tools=True).steps
        calling = replace(
            CALLING,
            content="" if steps & {history.text_before_calls, history.text_joined_to_calls} else ANSWER.content,
            reasoning=REASONING,
            calls=(CALL,) if history.split_parallel_calls in steps else (CALL, CALL_2),
        )
        thinking = self._markers_in_reply(replace(ANSWER, reasoning=REASONING)) | self._markers_in_reply(ANSWER)
        inside = thinking | self._markers_in_reply(calling)
        inside |= {f"</{marker[1:]}" for marker in inside if _BARE_TAG.fullmatch(marker)}
        # Some templates also close the turn between two calls. That closer stays, or no plain reply would end.
        eos = {self._vocabulary.eos.text} if self._vocabulary.eos else set()
        inside -= eos - thinking
        if self._leading_markers(after_answer, inside):
            return inside
        return inside - eos - (set(self._pattern.findall(after_answer)[:1]) - thinking)

    def _markers_in_reply(self, reply: Message) -> set[str]:
        """Returns the markers from where the model starts writing up to the last text of this reply."""
        options = {"tools": (TOOL,) if reply.calls else (), "template_variables": THINKING_ON}
        opened = _between(self._render([USER], **options), USER.content)
        whole = _between(self._render([USER, reply], opens_reply=False, **options), USER.content)
        start = len(common_prefix(opened, whole))
        end = max(whole.rfind(text) for text in (ANSWER.content, "ValueOne", "ValueTwo"))
        return {found[0] for found in self._pattern.finditer(whole, 0, max(end, 0)) if found.end() > start}

    def _markers_around_result(self) -> list[str]:
        """Returns the last control token of a call, and the first token of its result."""
        tokens = self._vocabulary.special
        if history.calls_as_text in self._renderer.quirks(with_tools=True).steps:
            # Even a template that can't write calls may have a turn for a result.
            text = Quirks().try_render(self._renderer.template, ChatRequest(messages=(USER, ANSWER, RESULT)))
            gap = _between(text[-_MAX_SEARCHED_LENGTH:], ANSWER.content, RESULT.content)
            return [marker for marker in self._leading_markers(gap, set()) if marker in tokens]
        called = _between(self._render([USER, CALLING], tools=(TOOL,), opens_reply=False), "ValueOne")
        gap = _between(self._render([USER, CALLING, RESULT], tools=(TOOL,)), "ValueOne", RESULT.content)
        shared = len(common_prefix(called, gap))
        closer = [found[0] for found in self._pattern.finditer(gap) if found.end() <= shared][-1:]
        first = self._pattern.match(gap[shared:].lstrip())
        opener = [first[0]] if first else []
        return [m for m in closer if m in tokens and tokens[m].type == "control"] + [m for m in opener if m in tokens]

    def _opener_with_role(self, gap: str) -> list[str]:
        """Returns the next turn's opener with its role, as in `<|start|>user`, for markers that replies have too."""
        named = (found.start() for found in self._pattern.finditer(gap) if gap[found.end() :][:1].isalpha())
        return [gap[start:].strip() for start in named][:1]

    def _leading_markers(self, gap: str, inside: set[str]) -> list[str]:
        """Returns the markers up to the name of the next role: `<|eot|><|start|>user<|body|>` gives the first two."""
        markers: list[str] = []
        position = 0
        for found in self._pattern.finditer(gap):
            # A tag such as <user> also occurs in ordinary XML, so it is matched as text only if nothing else is.
            risky = found[0] not in self._vocabulary.special and _BARE_TAG.fullmatch(found[0])
            if markers and (gap[position : found.start()].strip() or risky):
                break
            if found[0] not in inside:
                markers.append(found[0])
            position = found.end()
        return markers

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        """Returns the end of a probe's prompt, or nothing if it is refused, and records the markers in it."""
        text = self._renderer.try_render(messages, **options)[-_MAX_SEARCHED_LENGTH:]
        self._written.update(self._pattern.findall(text))
        return text


def _plain_text_closer(tail: str) -> list[str]:
    """Returns what follows an answer on its line, such as `###END###`, if it is long enough to be a closer."""
    closer = tail.partition("\n")[0].strip()
    return [closer] if len(closer) >= _SHORTEST_CLOSER else []


def _between(text: str, start: str, end: str | None = None) -> str:
    """Returns what follows `start`, up to `end`, or nothing if either is missing."""
    if start not in text:
        return ""
    rest = text[text.index(start) + len(start) :]
    return rest if end is None else rest[: max(rest.find(end), 0)]
