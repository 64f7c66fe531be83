"""The one parser of replies, plain or streamed."""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

from llamaserve.chat.parsing.calls import CallReader
from llamaserve.chat.parsing.channels import Channels
from llamaserve.chat.parsing.cursor import Cursor, Reading
from llamaserve.chat.parsing.deltas import DeltaBuilder
from llamaserve.chat.parsing.formats import GENERIC, CallFormat
from llamaserve.chat.parsing.patterns import GAP, attempt, first_step, is_tag
from llamaserve.chat.schemas.validation import mismatch
from llamaserve.core.events import Delta, Notice, TextDelta
from llamaserve.core.jobs import Grammar, ThinkingBlock
from llamaserve.core.requests import JsonSchema

_LINE_BREAKS = re.compile(r"[\r\n]*")
_QUOTING = "`'\"(\\"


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
    """Turns one reply's outputs into deltas of reasoning, text and tool calls.

    The worker has already set the opening block of reasoning apart. The parser still finds reasoning that is reopened
    later, and calls at the end of reasoning that was never closed. Its readers are generators: see `cursor.py`.
    """

    def __init__(self, shape: ReplyShape, choice: int = 0) -> None:
        self._shape = shape
        self._cursor = Cursor()  # over all that follows the opening reasoning
        self._reasoning_cursor = Cursor()
        self._has_reasoning = self._still_thinking = False
        self._deltas = DeltaBuilder(choice, expects_calls=bool(shape.tools), most_calls=shape.most_calls)
        self._calls = CallReader(self._cursor, self._deltas, shape.format, shape.tools)
        closers = dict.fromkeys(shape.format.closers, shape.format.openers) if shape.tools else {}
        if shape.thinking and is_tag(shape.thinking.closer):
            closers[shape.thinking.closer] = {shape.thinking.opener}
        self._strays = _StrayClosers(closers)
        self._answer_text: list[str] = []  # kept only if it has a schema to fit
        self._reader = self._read_reply()

    @property
    def calls(self) -> int:
        return len(self._deltas.calls)

    @property
    def has_calls_to_run(self) -> bool:
        return bool(self.calls) and not self._deltas.has_broken_call

    @property
    def notices(self) -> tuple[Notice, ...]:
        return tuple(sorted(self._deltas.notices, key=lambda notice: notice.code))

    def feed(self, text: str, reasoning: str | None = None) -> list[Delta]:
        """Takes the `text` and `reasoning` of an `Output`, and returns the deltas that are now certain."""
        if reasoning is not None:
            self._has_reasoning = True
            self._reasoning_cursor.feed(reasoning)
        if text:
            self._reasoning_cursor.ended = True
            self._cursor.feed(text)
        next(self._reader, None)
        deltas = self._deltas.drain()
        if self._shape.checked_schema is not None:
            self._answer_text += [delta.text for delta in deltas if isinstance(delta, TextDelta)]
        return deltas

    def close(self, cut_short: bool = False, still_thinking: bool = False) -> list[Delta]:
        """Returns what was held back. `cut_short` says that a limit ended the reply, and not the model."""
        self._cursor.ended = self._reasoning_cursor.ended = True
        self._calls.cut_short, self._still_thinking = cut_short, still_thinking
        return self.feed("")

    def mismatches(self) -> Iterator[Notice]:
        """Yields a warning for each call or answer of a finished reply that does not fit its schema."""
        shape, calls = self._shape, self._deltas.calls
        values = [(f"The call of {c.name!r:.70}", c.arguments, shape.tools[c.name]) for c in calls if c.arguments]
        if shape.checked_schema is not None and self._answer_text and not calls:
            written = (shape.grammar.answer or shape.grammar).written if shape.grammar else ""
            values.append(("The reply", written + "".join(self._answer_text), shape.checked_schema))
        for subject, text, schema in values:
            fault = mismatch(text, schema)
            if fault:
                yield Notice("schema_mismatch", f"{subject} does not fit its schema: {fault}. Try again.")

    def _read_reply(self) -> Reading[None]:
        shape = self._shape
        while not (self._has_reasoning or self._reasoning_cursor.ended):
            yield
        if shape.thinking and self._has_reasoning:
            if shape.is_padded and shape.thinking.starts_inside:
                yield from self._reasoning_cursor.take(" ")
            yield from self._read_reasoning(self._reasoning_cursor, shape.thinking.opener)
            yield from self._reasoning_cursor.until((), self._cursor.feed)  # what is left is calls
            yield from self._skip_gap()
        elif shape.is_padded:
            yield from self._cursor.take(" ")
        if shape.channels and shape.channels.lead:
            yield from attempt(self._cursor, GAP + shape.channels.lead)
        if shape.is_json:
            yield from self._cursor.skip_space()
        if shape.tools:
            self._deltas.text((yield from self._cursor.skip_space()))
            if (yield from self._calls.at_call()):
                yield from self._read_calls()
        if shape.grammar and not shape.grammar.triggers:
            yield from self._cursor.until((), self._deltas.text)
        else:
            yield from self._read_free_answer()
        self._deltas.end_text()

    def _read_reasoning(self, cursor: Cursor, opener: str, closer: str | None = None) -> Reading[None]:
        """Emits reasoning up to the closer, the cursor's end, or calls that end the reply."""
        yield from attempt(cursor, GAP + opener)  # some models repeat the opener that the template wrote
        yield from cursor.run(_LINE_BREAKS)
        call_openers = set(filter(is_tag, self._shape.format.openers)) if self._shape.tools else set()
        stops = call_openers | {closer} if closer else call_openers
        while (found := (yield from cursor.until(stops, self._deltas.reasoning))) in call_openers:
            if (yield from self._calls_end_the_reply(cursor, closer)):
                break
            self._deltas.reasoning(cursor.advance(len(found)))
        self._deltas.end_reasoning()

    def _calls_end_the_reply(self, cursor: Cursor, closer: str | None) -> Reading[bool]:
        """Looks ahead, and returns whether the model went straight from unclosed reasoning to its last calls.

        No grammar held such calls, so they count only if they fit their schemas.
        """
        shape, start = self._shape, cursor.position
        trial = DeltaBuilder(0, expects_calls=True, most_calls=None)
        yield from CallReader(cursor, trial, shape.format, shape.tools).calls()
        yield from cursor.skip_space()
        are_last = cursor.exhausted and not self._calls.cut_short and not trial.notices
        is_closed = closer in cursor.since(start) if closer else not self._still_thinking
        cursor.rewind(start)
        if not (are_last and trial.calls) or is_closed:
            return False
        return not any(mismatch(call.arguments, shape.tools[call.name]) for call in trial.calls)

    def _skip_gap(self) -> Reading[None]:
        """Skips the whitespace after reasoning, except for the indentation of the answer's first line."""
        _, line_break, indentation = (yield from self._cursor.skip_space()).rpartition("\n")
        if line_break:
            self._cursor.rewind(self._cursor.position - len(indentation))

    def _read_free_answer(self) -> Reading[None]:
        """Emits text, calls and reopened reasoning, and drops the channel markers and stray closers among them."""
        shape, channels = self._shape, self._shape.channels
        openers = shape.format.openers if shape.tools else set()
        framing = [channels.lead, *channels.framing] if channels and (channels.lead or self._has_reasoning) else []
        reopener = {channels.opener} if channels and channels.reopens else set()
        stops = openers | reopener | {first_step(each) for each in framing if each} | self._strays.markers

        def emit(text: str) -> None:
            self._strays.note(text)
            self._deltas.text(text)

        while found := (yield from self._cursor.until(stops, emit)):
            if found in openers:
                yield from self._read_calls()
            elif channels and found in reopener:
                self._deltas.end_text()
                yield from self._read_reasoning(self._cursor, channels.opener, channels.closer)
                yield from self._cursor.take(channels.closer)
                yield from self._skip_gap()
            elif not (yield from self._skip_one_of(framing)):
                marker = self._cursor.advance(len(found))
                emit("" if self._strays.is_stray(marker) else marker)

    def _read_calls(self) -> Reading[None]:
        n_before = self.calls
        opener = yield from self._cursor.peek(self._shape.format.openers)
        yield from self._calls.calls()
        were_calls = self.calls > n_before and not self._deltas.has_broken_call
        self._strays.note("\n" if were_calls else opener)  # what did not parse is text, so its closer is too

    def _skip_one_of(self, patterns: list[str]) -> Reading[bool]:
        for pattern in filter(None, patterns):
            if (yield from attempt(self._cursor, pattern)) is not None:
                return True
        return False


class _StrayClosers:
    """Tells a closing tag that the model left by mistake from one that its answer has opened or quotes."""

    def __init__(self, openers: Mapping[str, Set[str]]) -> None:
        """`openers` maps each closing tag to the tags that open it."""
        self._openers = openers
        self.markers = set(openers).union(*openers.values())
        self._written: set[str] = set()
        self._last = "\n"

    def note(self, text: str) -> None:
        """Records a piece of the answer. Each of `markers` must come as a piece of its own."""
        self._written |= {text} & self.markers
        self._last = text[-1:] or self._last

    def is_stray(self, marker: str) -> bool:
        return marker in self._openers and self._last not in _QUOTING and not self._openers[marker] & self._written
