"""Learns how a model writes its replies by rendering made-up conversations with its template."""

import re
from dataclasses import dataclass, replace
from typing import get_args

from llamaserve.chat.markers.search import common_prefix
from llamaserve.chat.parsing.channels import CHANNELS, Channels
from llamaserve.chat.parsing.formats import FORMATS, GENERIC, CallFormat, Tags
from llamaserve.chat.parsing.parser import ReplyParser, ReplyShape
from llamaserve.chat.rendering.history import calls_as_text
from llamaserve.chat.rendering.probing import ANSWER, CALL, CALLING, REASONING, THINKING_OFF, THINKING_ON, TOOL, USER
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.core.events import ArgumentsDelta, TextDelta
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.model.spec import Effort

EFFORT_LEVELS: tuple[str, ...] = get_args(Effort)

_TAG = r"(<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\])"
_TAGGED_REASONING = re.compile(rf"{_TAG}\s{{0,4}}{REASONING}\s{{0,4}}{_TAG}")
_LONGEST_REPLY = 4096  # no honest template needs more for one short call


@dataclass(frozen=True)
class ToolSupport:
    """What a template does for tools itself. What it does not do is written into the messages."""

    format: CallFormat = GENERIC
    lists_tools: bool = False
    writes_calls: bool = False


def detect_tools(renderer: Renderer, vocabulary: VocabularyInfo) -> ToolSupport:
    """Finds the model's call format, and whether its template shows tools and earlier calls."""
    prompt = renderer.try_render([USER], tools=(TOOL,))
    lists_tools = TOOL.description in prompt
    writes_calls = calls_as_text not in renderer.quirks(with_tools=True).steps
    if writes_calls:
        format = _format_that_parses(prompt, renderer.try_render([USER, CALLING], tools=(TOOL,), opens_reply=False))
    else:
        format = _format_by_opener(prompt, vocabulary) if lists_tools else None
    return ToolSupport(format, lists_tools, writes_calls) if format else ToolSupport()


def detect_channels(renderer: Renderer, vocabulary: VocabularyInfo) -> Channels | None:
    """Finds the markers around the model's reasoning. Returns None for a model that does not reason."""
    answered = renderer.try_render([USER, replace(ANSWER, reasoning=REASONING)], opens_reply=False)
    evidence = renderer.template.source + answered
    for channels in CHANNELS:
        if all(marker in evidence for marker in (channels.opener, channels.lead, channels.sign)):
            return channels
    tags = _TAGGED_REASONING.search(answered)
    if tags:
        return Channels(tags[1], tags[2])
    # A template that only strips old reasoning names the closer alone, and a borrowed one names nothing.
    plain = (channels for channels in CHANNELS if not channels.lead and not channels.sign)
    return next((c for c in plain if c.closer in evidence or c.closer in vocabulary.special), None)


def detect_closing(renderer: Renderer, channels: Channels) -> tuple[str, str]:
    """Returns what the template writes before the reasoning's closer, and between that closer and the answer."""
    closer, lead = re.escape(channels.closer), re.escape(channels.lead)
    gap = rf"((?:\n{{1,4}}| )?{lead})"  # as much as a grammar takes there
    answered = renderer.try_render(
        [USER, replace(ANSWER, reasoning=REASONING)], opens_reply=False, template_variables=THINKING_ON
    )
    found = re.search(rf"{REASONING}(\n?)\s*{closer}{gap}", answered)
    if found:
        return found[1], found[2]
    # A template that drops old reasoning may still write an empty block when thinking is off.
    opened = renderer.try_render([USER], template_variables=THINKING_OFF).rpartition(USER.content)[2]
    found = re.search(rf"(\n?){closer}{gap}\Z", opened)
    if found and (found[2] or not found[1]):  # after a line break, the gap may only have been trimmed away
        return found[1], found[2]
    return ("\n", "\n\n") if channels.closer == "</think>" else ("", channels.lead)


def detect_effort_levels(renderer: Renderer) -> tuple[str, ...]:
    """Returns the levels of reasoning effort that the template accepts. Apps offer OpenAI's, and it may refuse some."""
    if "reasoning_effort" not in renderer.template.source:
        return EFFORT_LEVELS
    return tuple(
        level
        for level in EFFORT_LEVELS
        if renderer.try_render([USER], template_variables={"reasoning_effort": level, "enable_thinking": True})
    )


def shows_documents(renderer: Renderer) -> bool:
    """Returns whether the template writes its `documents` variable into the prompt."""
    document = {"title": "TitleOne", "text": "DocumentOne"}
    return document["text"] in renderer.try_render([USER], template_variables={"documents": [document]})


def _format_that_parses(prompt: str, called: str) -> CallFormat | None:
    """Returns the format that parses the call in `called`, and leaves the least text over."""
    # The reply begins where the prompt ends, unless the prompt opens a block that finished turns leave out.
    for start in (len(common_prefix(prompt, called)), max(called.rfind(USER.content), 0)):
        reply = called[start : start + _LONGEST_REPLY]
        lengths = {format: _unparsed_length(format, reply) for format in FORMATS}
        leftovers = {format: length for format, length in lengths.items() if length is not None}
        if leftovers:
            return min(leftovers, key=leftovers.__getitem__)
    return None


def _unparsed_length(format: CallFormat, reply: str) -> int | None:
    """Returns how much of the reply is text beside the probe's call, or None if the format misses the call."""
    parser = ReplyParser(ReplyShape(format=replace(format, also=()), tools={TOOL.name: TOOL.parameters}))
    deltas = parser.feed(reply) + parser.close()
    if "".join(delta.text for delta in deltas if isinstance(delta, ArgumentsDelta)) != CALL.arguments:
        return None
    return sum(len(delta.text) for delta in deltas if isinstance(delta, TextDelta))


def _format_by_opener(prompt: str, vocabulary: VocabularyInfo) -> CallFormat | None:
    """Returns the format whose opener the prompt or the vocabulary has, for a template that can't write a call."""
    for evidence in (prompt, vocabulary.special):
        for format in FORMATS:
            tags = (re.match(_TAG, opener) for opener in format.openers)
            markers = [tag[0] for tag in tags if tag]
            if not isinstance(format.arguments, Tags) and any(marker in evidence for marker in markers):
                return format
    return None
