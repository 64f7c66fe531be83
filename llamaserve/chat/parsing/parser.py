"""The one parser of replies, plain or streamed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from llamaserve.chat.parsing.calls import CallReader
from llamaserve.chat.parsing.channels import Channels
from llamaserve.chat.parsing.cursor import Cursor, Reading
from llamaserve.chat.parsing.deltas import DeltaBuilder
from llamaserve.chat.parsing.formats import GENERIC, CallFormat
from llamaserve.core.events import Delta, Notice
from llamaserve.core.jobs import Grammar, ThinkingBlock
from llamaserve.core.requests import JsonSchema

_LINE_BREAKS = re.compile(r"[\r\n]*")


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What one request's replies may hold. By default, only text."""

    channels: Channels | None = None
    thinking: ThinkingBlock | None = None
    format: CallFormat = GENERIC
    tools: Mapping[str, JsonSchema] = field(default_factory=dict)  # parameters by name
    parallel_calls: bool = True
    grammar: Grammar | None = None  # with one, a marker inside the answer is data
    is_json: bool = False
    is_padded: bool = False  # the space that the reply starts with belongs to the template


class ReplyParser:
    def __init__(self, shape: ReplyShape, choice: int = 0) -> None:
        self._shape = shape
        self._cursor = Cursor()
        self._deltas = DeltaBuilder(choice, expects_calls=bool(shape.tools), parallel_calls=shape.parallel_calls)
        self._calls = CallReader(self._cursor, self._deltas, shape.format, shape.tools)
        self._reading = self._reply()

    @property
    def calls(self) -> int:
        return self._deltas.calls

    @property
    def notices(self) -> tuple[Notice, ...]:
        return tuple(sorted(self._deltas.notices, key=lambda notice: notice.code))

    def feed(self, text: str) -> list[Delta]:
        self._cursor.feed(text)
        next(self._reading, None)
        return self._deltas.drain()

    def close(self, cut_short: bool = False) -> list[Delta]:
        """Releases what was held back. `cut_short` says that a limit ended the reply, and not the model."""
        self._cursor.ended = True
        self._calls.cut_short = cut_short
        return self.feed("")

    def _reply(self) -> Reading[None]:
        shape, thinking = self._shape, self._shape.thinking
        thought = False
        if shape.is_padded:
            yield from self._cursor.take(" ")
        if thinking and (thinking.starts_inside or (yield from self._opens_with(thinking.opener))):
            yield from self._reasoning(thinking.opener, thinking.closer)
            thought = True
        if shape.channels and shape.channels.lead:
            yield from self._opens_with(shape.channels.lead)
        if shape.is_json:
            yield from self._cursor.skip_space()
        if shape.tools:
            self._deltas.text((yield from self._cursor.skip_space()))
            if (yield from self._calls.at_call()):
                yield from self._calls.calls()
        yield from self._answer(thought)
        self._deltas.end_text()

    def _opens_with(self, marker: str) -> Reading[bool]:
        start = self._cursor.position
        yield from self._cursor.skip_space()
        if (yield from self._cursor.take(marker)):
            return True
        self._cursor.rewind(start)
        return False

    def _reasoning(self, opener: str, closer: str) -> Reading[None]:
        yield from self._opens_with(opener)  # some models repeat the opener that the template wrote
        yield from self._cursor.run(_LINE_BREAKS)
        yield from self._cursor.until([closer], self._deltas.reasoning)
        yield from self._cursor.take(closer)
        self._deltas.end_reasoning()
        _, line_break, indentation = (yield from self._cursor.skip_space()).rpartition("\n")
        if line_break:  # the answer's first line keeps its indentation
            self._cursor.rewind(self._cursor.position - len(indentation))

    def _answer(self, thought: bool) -> Reading[None]:
        shape, channels = self._shape, self._shape.channels
        openers = shape.format.openers if shape.tools else set()
        framing = {channels.lead, *channels.framing} - {""} if channels and (channels.lead or thought) else set()
        reopener = {channels.opener} if channels and channels.reopens else set()
        stops = set() if shape.grammar else openers | framing | reopener
        while found := (yield from self._cursor.until(stops, self._deltas.text)):
            if found in openers:
                yield from self._calls.calls()
            elif channels and found in reopener:
                self._deltas.end_text()
                yield from self._reasoning(channels.opener, channels.closer)
            else:
                self._cursor.advance(len(found))
