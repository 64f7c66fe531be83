"""The one parser of replies, plain or streamed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from llamaserve.chat.parsing.calls import CallReader
from llamaserve.chat.parsing.channels import Channels
from llamaserve.chat.parsing.cursor import Cursor, Reading
from llamaserve.chat.parsing.deltas import DeltaBuilder
from llamaserve.chat.parsing.formats import GENERIC, CallFormat
from llamaserve.chat.parsing.patterns import attempt, first_step, is_tag
from llamaserve.chat.parsing.stray_closers import StrayClosers
from llamaserve.chat.schemas.validation import mismatch
from llamaserve.core.events import Delta, Notice, TextDelta
from llamaserve.core.jobs import TOKEN_MARK, Grammar, ThinkingBlock
from llamaserve.core.requests import JsonSchema

_LINE_BREAKS = re.compile(r"[\r\n]*")


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What one request's replies may hold. By default, only text."""

    channels: Channels | None = None
    thinking: ThinkingBlock | None = None
    format: CallFormat = GENERIC
    tools: Mapping[str, JsonSchema] = field(default_factory=dict)  # parameters by name
    most_calls: int | None = None
    grammar: Grammar | None = None  # if it holds the whole reply, a marker inside the answer is data
    is_json: bool = False
    checked_schema: JsonSchema | None = None  # of the answer, where the grammar does not enforce all of it
    is_padded: bool = False  # the space that the reply starts with belongs to the template


class ReplyParser:
    def __init__(self, shape: ReplyShape, choice: int = 0) -> None:
        self._shape = shape
        self._cursor = Cursor()
        self._deltas = DeltaBuilder(choice, expects_calls=bool(shape.tools), most_calls=shape.most_calls)
        self._calls = CallReader(self._cursor, self._deltas, shape.format, shape.tools)
        closers = dict.fromkeys(shape.format.closers, shape.format.openers) if shape.tools else {}
        if shape.thinking and is_tag(shape.thinking.closer):
            closers[shape.thinking.closer] = {shape.thinking.opener}
        self._strays = StrayClosers(closers)
        self._said: list[str] = []  # the answer's text, if it has a schema to fit
        self._reading = self._reply()

    @property
    def calls(self) -> int:
        return len(self._deltas.calls)

    @property
    def has_calls_to_run(self) -> bool:
        return bool(self.calls) and not self._deltas.has_broken_call

    @property
    def notices(self) -> tuple[Notice, ...]:
        return tuple(sorted(self._deltas.notices, key=lambda notice: notice.code))

    def feed(self, text: str) -> list[Delta]:
        self._cursor.feed(text)
        next(self._reading, None)
        deltas = self._deltas.drain()
        if self._shape.checked_schema is not None:
            self._said += [delta.text for delta in deltas if isinstance(delta, TextDelta)]
        return deltas

    def close(self, cut_short: bool = False) -> list[Delta]:
        """Releases what was held back. `cut_short` says that a limit ended the reply, and not the model."""
        self._cursor.ended = True
        self._calls.cut_short = cut_short
        return self.feed("")

    def mismatches(self) -> Iterator[Notice]:
        """For each value of a finished reply that does not fit its schema."""
        shape, calls = self._shape, self._deltas.calls
        values = [(f"The call of {c.name!r:.70}", c.arguments, shape.tools[c.name]) for c in calls if c.arguments]
        if shape.checked_schema is not None and self._said and not calls:
            answer = shape.grammar and (shape.grammar.answer or shape.grammar)
            values.append(("The reply", "".join([answer.written if answer else "", *self._said]), shape.checked_schema))
        for subject, text, schema in values:
            if fault := mismatch(text, schema):
                yield Notice("schema_mismatch", f"{subject} does not fit its schema: {fault}. Try again.")

    def _reply(self) -> Reading[None]:
        shape, thinking = self._shape, self._shape.thinking
        thought = False
        if shape.is_padded:
            yield from self._cursor.take(" ")
        if thinking and (thinking.starts_inside or (yield from self._opens_with(thinking.opener))):
            yield from self._reasoning(thinking.opener, thinking.marked_closer)
            thought = True
        if shape.channels and shape.channels.lead:
            yield from self._opens_with(shape.channels.lead)
        if shape.is_json:
            yield from self._cursor.skip_space()
        if shape.tools:
            self._deltas.text((yield from self._cursor.skip_space()))
            if (yield from self._calls.at_call()):
                yield from self._read_calls()
        if shape.grammar and not shape.grammar.triggers:
            yield from self._cursor.until((), self._deltas.text)
        else:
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
        def emit(text: str) -> None:
            self._deltas.reasoning(text.replace(TOKEN_MARK, ""))

        yield from self._opens_with(opener)  # some models repeat the opener that the template wrote
        yield from self._cursor.run(_LINE_BREAKS)
        openers = set(filter(is_tag, self._shape.format.openers)) if self._shape.tools else set()
        while (found := (yield from self._cursor.until({closer, *openers}, emit))) in openers:
            if (yield from self._calls_end_the_reply(closer)):
                break
            emit(self._cursor.advance(len(found)))
        yield from self._cursor.take(closer)
        self._deltas.end_reasoning()
        _, line_break, indentation = (yield from self._cursor.skip_space()).rpartition("\n")
        if line_break:  # the answer's first line keeps its indentation
            self._cursor.rewind(self._cursor.position - len(indentation))

    def _calls_end_the_reply(self, closer: str) -> Reading[bool]:
        """A model may go straight from reasoning to its calls. No grammar held them, so they count only if they fit."""
        shape, start = self._shape, self._cursor.position
        trial = DeltaBuilder(0, expects_calls=True, most_calls=None)
        yield from CallReader(self._cursor, trial, shape.format, shape.tools).calls()
        yield from self._cursor.skip_space()
        are_last = self._cursor.exhausted and not self._calls.cut_short and not trial.notices
        is_closed = closer in self._cursor.since(start)
        self._cursor.rewind(start)
        if not (are_last and trial.calls) or is_closed:
            return False
        return not any(mismatch(call.arguments, shape.tools[call.name]) for call in trial.calls)

    def _answer(self, thought: bool) -> Reading[None]:
        shape, channels = self._shape, self._shape.channels
        openers = shape.format.openers if shape.tools else set()
        framing = [channels.lead, *channels.framing] if channels and (channels.lead or thought) else []
        reopener = {channels.opener} if channels and channels.reopens else set()
        strays = self._strays
        stops = openers | reopener | {first_step(each) for each in framing if each} | strays.markers

        def emit(text: str) -> None:
            strays.note(text)
            self._deltas.text(text)

        while found := (yield from self._cursor.until(stops, emit)):
            if found in openers:
                yield from self._read_calls()
            elif channels and found in reopener:
                self._deltas.end_text()
                yield from self._reasoning(channels.opener, channels.closer)
            elif not (yield from self._take_one_of(framing)):
                marker = self._cursor.advance(len(found))
                emit("" if strays.is_stray(marker) else marker)

    def _read_calls(self) -> Reading[None]:
        before, opener = self.calls, (yield from self._cursor.peek(self._shape.format.openers))
        yield from self._calls.calls()
        self._strays.note("\n" if self.calls > before and not self._deltas.has_broken_call else opener)

    def _take_one_of(self, patterns: list[str]) -> Reading[bool]:
        for pattern in filter(None, patterns):
            if (yield from attempt(self._cursor, pattern)) is not None:
                return True
        return False
