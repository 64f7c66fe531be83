"""Learns how a model writes its replies by rendering made-up conversations with its template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamaserve.chat.markers.patterns import shared_start
from llamaserve.chat.parsing.channels import CHANNELS, Channels
from llamaserve.chat.parsing.formats import FORMATS, GENERIC, CallFormat, Tags
from llamaserve.chat.parsing.parser import ReplyParser, ReplyShape
from llamaserve.chat.rendering.history import calls_as_text
from llamaserve.chat.rendering.probing import ANSWER, CALL, CALLING, REASONING, TOOL, USER
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import TemplateFailed
from llamaserve.core.events import ArgumentsDelta, TextDelta
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.requests import Message, Tool

_TAG = r"(<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\])"
_TAGGED_REASONING = re.compile(rf"{_TAG}\s{{0,4}}{REASONING}\s{{0,4}}{_TAG}")
_LONGEST_REPLY = 4096  # no honest template needs more for one short call


@dataclass(frozen=True)
class ToolSupport:
    """What the template does itself. The rest is written into the messages."""

    format: CallFormat = GENERIC
    lists_tools: bool = False
    writes_calls: bool = False


def detect_tools(renderer: Renderer, vocabulary: VocabularyInfo) -> ToolSupport:
    prompt = _render(renderer, [USER], [TOOL], open_reply=True)
    lists_tools = TOOL.description in prompt
    writes_calls = calls_as_text not in renderer.quirks(with_tools=True).steps
    if writes_calls:
        format = _format_that_parses(prompt, _render(renderer, [USER, CALLING], [TOOL]))
    else:
        format = _format_that_is_named(prompt, vocabulary) if lists_tools else None
    return ToolSupport(format, lists_tools, writes_calls) if format else ToolSupport()


def detect_channels(renderer: Renderer, vocabulary: VocabularyInfo) -> Channels | None:
    answered = _render(renderer, [USER, replace(ANSWER, reasoning=REASONING)], [])
    evidence = renderer.template.source + answered
    for channels in CHANNELS:
        if all(marker in evidence for marker in (channels.opener, channels.lead, channels.sign)):
            return channels
    if tags := _TAGGED_REASONING.search(answered):
        return Channels(tags[1], tags[2])
    # A template that only strips old reasoning names the closer alone, and a borrowed one names nothing.
    plain = (channels for channels in CHANNELS if not channels.lead and not channels.sign)
    return next((c for c in plain if c.closer in evidence or c.closer in vocabulary.special), None)


def detect_closing(renderer: Renderer, channels: Channels) -> tuple[str, str]:
    """What the template writes before the closer of the reasoning, and between the closer and the answer."""
    closer, lead = re.escape(channels.closer), re.escape(channels.lead)
    gap = rf"((?:\n{{1,4}}| )?{lead})"  # as much as a grammar takes there
    answered = _render(renderer, [USER, replace(ANSWER, reasoning=REASONING)], [], thinking=True)
    if found := re.search(rf"{REASONING}(\n?)\s*{closer}{gap}", answered):
        return found[1], found[2]
    # A template that drops old reasoning may still write an empty block when thinking is off.
    opened = _render(renderer, [USER], [], open_reply=True, thinking=False).rpartition(USER.content)[2]
    found = re.search(rf"(\n?){closer}{gap}\Z", opened)
    if found and (found[2] or not found[1]):  # after a line break, the gap may only have been trimmed away
        return found[1], found[2]
    return ("\n", "\n\n") if channels.closer == "</think>" else ("", channels.lead)


def shows_documents(renderer: Renderer) -> bool:
    document = {"title": "TitleOne", "text": "DocumentOne"}
    try:
        return document["text"] in renderer.render([USER], variables={"documents": [document]})
    except TemplateFailed:
        return False


def _render(
    renderer: Renderer,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    open_reply: bool = False,
    thinking: bool | None = None,
) -> str:
    variables = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
    try:
        return renderer.render(messages, tools, open_reply=open_reply, variables=variables)
    except TemplateFailed:
        return ""


def _format_that_parses(prompt: str, called: str) -> CallFormat | None:
    """The format that reads the call back and leaves the least unexplained."""
    # The reply begins where the prompt ends, unless the prompt opens a block that finished turns leave out.
    for start in (len(shared_start(prompt, called)), max(called.rfind(USER.content), 0)):
        reply = called[start : start + _LONGEST_REPLY]
        leftovers = {format: left for format in FORMATS if (left := _leftover(format, reply)) is not None}
        if leftovers:
            return min(leftovers, key=leftovers.__getitem__)
    return None


def _leftover(format: CallFormat, reply: str) -> int | None:
    parser = ReplyParser(ReplyShape(format=replace(format, also=()), tools={TOOL.name: TOOL.parameters}))
    deltas = parser.feed(reply) + parser.close()
    if "".join(delta.text for delta in deltas if isinstance(delta, ArgumentsDelta)) != CALL.arguments:
        return None
    return sum(len(delta.text) for delta in deltas if isinstance(delta, TextDelta))


def _format_that_is_named(prompt: str, vocabulary: VocabularyInfo) -> CallFormat | None:
    """For a template that lists tools but can't write a call: the format whose opener it or the vocabulary has."""
    for evidence in (prompt, vocabulary.special):
        for format in FORMATS:
            markers = [tag[0] for opener in format.openers if (tag := re.match(_TAG, opener))]
            if not isinstance(format.arguments, Tags) and any(marker in evidence for marker in markers):
                return format
    return None
