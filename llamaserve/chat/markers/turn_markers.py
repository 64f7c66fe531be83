"""Learns from probe conversations what a template writes between turns, and what it writes inside a reply."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamaserve.chat.markers.patterns import SHAPE, any_of, shared_start, token_texts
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
    TOOL,
    USER,
    USER_2,
)
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import TemplateFailed
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.requests import Message

_THINKING_ON = {"enable_thinking": True, "thinking": True}
_BARE_TAG = re.compile(r"<[a-z]+>")
_SHORTEST_CLOSER = 4
_MOST_TEXT = 2**16  # of a probe's output that is searched for markers


@dataclass(frozen=True)
class TurnMarkers:
    ends: tuple[str, ...] = ()  # close the assistant's turn, or open someone else's
    words: tuple[str, ...] = ()  # open a turn in a template that has no markers
    pads_answer: bool = False  # the space in "Assistant: Yes" is left for the model to write
    inside: frozenset[str] = frozenset()  # written within one reply
    frame: frozenset[str] = frozenset()  # all that is written around the messages of a plain conversation
    written: frozenset[str] = frozenset()  # all that the template is known to write


def find_turn_markers(renderer: Renderer, vocabulary: VocabularyInfo) -> TurnMarkers:
    return _MarkerProbe(renderer, vocabulary).read()


class _MarkerProbe:
    def __init__(self, renderer: Renderer, vocabulary: VocabularyInfo) -> None:
        self._renderer = renderer
        self._vocabulary = vocabulary
        self._pattern = re.compile(f"{any_of(token_texts(vocabulary))}|{SHAPE}")
        self._written = set(self._markers(renderer.template.source))

    def read(self) -> TurnMarkers:
        before_user = _between(self._render([USER, ANSWER, USER_2]), ANSWER.content, USER_2.content)
        before_system = _between(self._render([USER, ANSWER, SYSTEM_2, USER_2]), ANSWER.content, SYSTEM_2.content)
        tail = self._after_last_answer(before_user)
        inside = self._inside_a_reply(tail or before_user)
        ends = [marker for gap in (tail, before_user, before_system) for marker in self._leading_markers(gap, inside)]
        ends = ends or _shapeless_closer(tail)
        opened = _between(self._render([USER]), USER.content)
        words = [] if ends else self._words([before_user, before_system, opened])
        plain = self._render([SYSTEM, USER, ANSWER, USER_2])
        opening = self._leading_markers(_between(plain, "", SYSTEM.content), inside)
        ends += [marker for marker in opening if marker in self._vocabulary.special]
        ends += [marker for marker in self._around_a_result() if marker not in inside]
        if not self._leading_markers(before_user, inside):
            ends += self._opener_with_role(before_user)
        return TurnMarkers(
            ends=tuple(dict.fromkeys(ends)),
            words=tuple(dict.fromkeys(words)),
            pads_answer=f"{USER.content}{opened} {ANSWER.content}" in plain,
            inside=frozenset(inside),
            frame=frozenset(self._markers(plain)),
            written=frozenset(self._written),
        )

    def _words(self, gaps: Sequence[str]) -> list[str]:
        return [gap.strip().splitlines()[0].strip() for gap in gaps if gap.strip() and not self._markers(gap)]

    def _after_last_answer(self, before_user: str) -> str:
        closed = self._render([USER, ANSWER], open_reply=False)
        tail = _between(closed, ANSWER.content)
        always_opens_a_reply = closed == self._render([USER, ANSWER])
        return shared_start(tail, before_user) if always_opens_a_reply else tail

    def _inside_a_reply(self, after_answer: str) -> set[str]:
        steps = self._renderer.quirks(with_tools=True).steps
        calling = replace(
            CALLING,
            content="" if steps & {history.text_before_calls, history.text_joined_to_calls} else ANSWER.content,
            reasoning=REASONING,
            calls=(CALL,) if history.one_call_a_turn in steps else (CALL, CALL_2),
        )
        thinking = self._in_reply(replace(ANSWER, reasoning=REASONING)) | self._in_reply(ANSWER)
        inside = thinking | self._in_reply(calling)
        inside |= {f"</{marker[1:]}" for marker in inside if _BARE_TAG.fullmatch(marker)}
        # Some templates also close the turn between two calls. That closer stays, or no plain reply would end.
        eos = {self._vocabulary.eos.text} if self._vocabulary.eos else set()
        inside -= eos - thinking
        if self._leading_markers(after_answer, inside):
            return inside
        return inside - eos - (set(self._markers(after_answer)[:1]) - thinking)

    def _in_reply(self, reply: Message) -> set[str]:
        """The markers from where the model starts writing up to the last text of its reply."""
        with_tools = bool(reply.calls)
        opened = _between(self._render([USER], with_tools, thinking=True), USER.content)
        whole = _between(self._render([USER, reply], with_tools, open_reply=False, thinking=True), USER.content)
        start = len(shared_start(opened, whole))
        end = max(whole.rfind(text) for text in (ANSWER.content, "ValueOne", "ValueTwo"))
        return {found[0] for found in self._pattern.finditer(whole, 0, max(end, 0)) if found.end() > start}

    def _around_a_result(self) -> list[str]:
        """The last control token of a call, and the first token of its result."""
        tokens = self._vocabulary.special
        if history.calls_as_text in self._renderer.quirks(with_tools=True).steps:
            return [marker for marker in self._leading_markers(self._before_bare_result(), set()) if marker in tokens]
        called = _between(self._render([USER, CALLING], with_tools=True, open_reply=False), "ValueOne")
        gap = _between(self._render([USER, CALLING, RESULT], with_tools=True), "ValueOne", RESULT.content)
        shared = len(shared_start(called, gap))
        closer = [found[0] for found in self._pattern.finditer(gap) if found.end() <= shared][-1:]
        opener = [found[0]] if (found := self._pattern.match(gap[shared:].lstrip())) else []
        return [m for m in closer if m in tokens and tokens[m].type == "control"] + [m for m in opener if m in tokens]

    def _before_bare_result(self) -> str:
        """A template that can't write calls may still have a turn for their results."""
        try:
            text = self._renderer.template.render(Quirks().messages([USER, ANSWER, RESULT], {}))
        except TemplateFailed:
            return ""
        return _between(text[-_MOST_TEXT:], ANSWER.content, RESULT.content)

    def _opener_with_role(self, gap: str) -> list[str]:
        """Where a reply has the same markers as the gap after it, the role tells them apart: `<|start|>user`."""
        named = (found.start() for found in self._pattern.finditer(gap) if gap[found.end() :][:1].isalpha())
        return [gap[start:].strip() for start in named][:1]

    def _leading_markers(self, gap: str, inside: set[str]) -> list[str]:
        """The markers up to the name of the next role: `<|eot|><|start|>user<|body|>` gives the first two."""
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

    def _render(
        self, messages: Sequence[Message], with_tools: bool = False, open_reply: bool = True, thinking: bool = False
    ) -> str:
        try:
            text = self._renderer.render(
                messages, [TOOL] * with_tools, open_reply=open_reply, variables=_THINKING_ON if thinking else {}
            )[-_MOST_TEXT:]
        except TemplateFailed:
            return ""
        self._written.update(self._markers(text))
        return text

    def _markers(self, text: str) -> list[str]:
        return self._pattern.findall(text)


def _shapeless_closer(tail: str) -> list[str]:
    """What follows an answer on its line, such as `###END###`, unless it is short enough to be punctuation."""
    closer = tail.partition("\n")[0].strip()
    return [closer] if len(closer) >= _SHORTEST_CLOSER else []


def _between(text: str, start: str, end: str | None = None) -> str:
    """What follows `start`, up to `end`; nothing if either is missing."""
    if start not in text:
        return ""
    rest = text[text.index(start) + len(start) :]
    return rest if end is None else rest[: max(rest.find(end), 0)]
