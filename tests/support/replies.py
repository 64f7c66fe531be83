"""Runs the reply parser over pieces of text, and folds its deltas."""

import json
from dataclasses import dataclass, field

from llamaserve.chat.parsing.formats import FORMATS, GENERIC
from llamaserve.chat.parsing.parser import ReplyParser
from llamaserve.core.events import ArgumentsDelta, CallStarted, ReasoningDelta, TextDelta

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


def parse_pieces(shape, pieces, cut_short=False):
    parser, parsed = ReplyParser(shape), Parsed()
    for delta in [delta for piece in pieces for delta in parser.feed(piece)] + parser.close(cut_short):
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
