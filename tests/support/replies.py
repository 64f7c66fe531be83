"""Runs pieces of a reply through the worker's ReplyText and the front's parser, and folds the deltas."""

import json
from dataclasses import dataclass, field, replace

from llamaserve.chat.parsing.formats import FORMATS, GENERIC
from llamaserve.chat.parsing.parser import ReplyParser
from llamaserve.core.events import ArgumentsDelta, CallStarted, ReasoningDelta, TextDelta
from llamaserve.core.jobs import Job
from llamaserve.scheduler.reply_text import ReplyText

FORMAT = {format.name: format for format in (*FORMATS, GENERIC)}


@dataclass
class Parsed:
    text: str = ""
    reasoning: str = ""
    raw_calls: list = field(default_factory=list)  # [name, the text of the arguments]
    warnings: list = field(default_factory=list)

    @property
    def calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.raw_calls]


def deltas_of(parser, thinking, pieces, cut_short):
    """The pieces are only text, so any that spell the closer end the reasoning."""
    reply = ReplyText(Job(prompts=(), thinking=thinking and replace(thinking, token=None)), at_line_start=False)
    for piece in [*pieces, None]:
        if piece is None:
            reply.close()
        else:
            reply.add(piece.encode())
        reasoning, text = reply.take()
        yield from parser.feed(text, reasoning)
    yield from parser.close(cut_short, reply.is_reasoning)


def parse_pieces(shape, pieces, cut_short=False):
    parser, parsed = ReplyParser(shape), Parsed()
    for delta in deltas_of(parser, shape.thinking, pieces, cut_short):
        match delta:
            case TextDelta():
                parsed.text += delta.text
            case ReasoningDelta():
                parsed.reasoning += delta.text
            case CallStarted():
                assert delta.index == len(parsed.raw_calls)
                parsed.raw_calls.append([delta.name, ""])
            case ArgumentsDelta():
                assert delta.index == len(parsed.raw_calls) - 1
                parsed.raw_calls[-1][1] += delta.text
    assert parser.calls == len(parsed.raw_calls)
    parsed.warnings = [notice.code for notice in parser.notices]
    return parsed


def parse(shape, text, cut_short=False):
    """Parses the text whole and one character at a time, which must agree."""
    whole = parse_pieces(shape, [text], cut_short)
    assert parse_pieces(shape, text, cut_short) == whole
    return whole
