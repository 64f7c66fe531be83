"""Turns a reply's bytes into reasoning and answer text, and finds the stop string or end marker that ends it."""

import codecs
from collections.abc import Iterable
from enum import Enum, auto

from llamaserve.core.jobs import Job, ThinkingBlock
from llamaserve.scheduler.backend import PhaseListener

_FIRST_SURROGATE = 0xD800  # decoded text never holds one


class _Phase(Enum):
    """A reply goes from START to ANSWER. One that reasons goes through REASONING, GAP and START again first."""

    START = auto()  # too little text to tell whether reasoning or the answer begins here
    REASONING = auto()
    GAP = auto()  # the whitespace between reasoning and answer, which stop strings must not see
    ANSWER = auto()


class ReplyText:
    """Holds back half characters, and whatever could still become a stop string or a marker.

    It decides whether the reply is in its reasoning. It tells the sampler as `listener`, and the front's parser by
    giving out the reasoning apart from the answer, without its opener and closer.
    """

    def __init__(self, job: Job, at_line_start: bool, listener: PhaseListener | None = None) -> None:
        self._thinking = job.thinking  # None once the reasoning is over
        self._listener = listener
        self._lead = job.thinking.lead if job.thinking else ""  # a header of the answer, as "<|channel|>final"
        self._stops = {stop: stop for stop in job.stop if stop}  # by how each can appear in the held text
        self._placeholders: dict[str, str] = {}  # a surrogate for each hidden token that a stop string names
        self._end_markers = (*job.ending.texts, *(f"\n{word}" for word in job.ending.line_starts))
        self._first_words = job.ending.line_starts if at_line_start else ()  # such as "User:"; they end the reply
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._phase = _Phase.START
        self._closer_token_at: int | None = None  # an offset in the text
        self._held = ""
        self._reasoning: list[str] = []  # released and not yet taken, like `_answer`
        self._answer: list[str] = []
        self.in_call = False  # a stop string there is part of an argument
        self.written = 0  # characters, held ones included
        self.released = 0  # characters that are no longer held, whether they were given out or dropped
        self.ended_by: str | None = None
        if job.thinking and job.thinking.starts_inside:
            self._start_reasoning()

    @property
    def is_reasoning(self) -> bool:
        return self._phase is _Phase.REASONING

    @property
    def in_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, piece: bytes) -> None:
        self._append(self._decoder.decode(piece))

    def add_hidden(self, name: str) -> None:
        """Adds a control token. It prints nothing, but gets a placeholder in the held text if a stop names it."""
        if name and name not in self._placeholders and any(name in stop for stop in self._stops):
            self._placeholders[name] = chr(_FIRST_SURROGATE + len(self._placeholders))
            self._stops |= {self._insert_placeholders(stop): stop for stop in self._stops.values()}
        self._append(self._placeholders.get(name, ""))

    def expect_closer(self) -> None:
        """Notes that the next piece is the closer's own token. The same text in other tokens closes nothing."""
        if self.is_reasoning:
            self._release(len(self._held))
            self._closer_token_at = self.released

    def close(self) -> None:
        """Releases what was held for a match that can no longer come. Half a character is dropped."""
        if self._phase is _Phase.START and self.ended_by is None:
            self._phase = _Phase.ANSWER
            self._scan()
        self._release(len(self._held))

    def take(self) -> tuple[str | None, str]:
        """Returns the reasoning and the answer text released since the last call.

        The reasoning is None if there was none, and "" if its block has only just opened.
        """
        reasoning = self._drain(self._reasoning) if self._reasoning else None
        return reasoning, self._drain(self._answer)

    def _drain(self, pieces: list[str]) -> str:
        text = "".join(pieces)
        pieces.clear()
        for placeholder in self._placeholders.values():
            text = text.replace(placeholder, "")
        return text

    def _insert_placeholders(self, stop: str) -> str:
        for name, placeholder in self._placeholders.items():
            stop = stop.replace(name, placeholder)
        return stop

    def _append(self, text: str) -> None:
        self._held += text
        self.written += len(text)
        scanned = None
        while self.ended_by is None and self._phase is not scanned:  # a new phase takes its own look at the held text
            scanned = self._phase
            self._scan()

    def _scan(self) -> None:
        """Releases the held text that this phase is sure of, and moves to the next phase if this one has ended."""
        match self._phase:
            case _Phase.START:
                self._scan_start()
            case _Phase.REASONING:
                assert self._thinking
                self._scan_reasoning(self._thinking)
            case _Phase.GAP:
                self._release(len(self._held) - len(self._held.lstrip()))
                if self._held:  # the answer starts a line, so a marker such as "\nUser:" now counts without its "\n"
                    self._first_words = tuple(marker[1:] for marker in self._end_markers if marker[0] == "\n")
                    self._phase = _Phase.START
            case _Phase.ANSWER:
                patterns = self._end_markers if self.in_call else (*self._end_markers, *self._stops)
                if found := self._release_until(patterns):
                    self._end(found)

    def _scan_start(self) -> None:
        """Decides how the text begins: with a word that ends the reply, with reasoning, or with the answer.

        The answer's header is released at once, for the front's parser to remove, so that no stop string matches in it.
        """
        opener = self._thinking.opener if self._thinking else ""
        text = self._held.lstrip()
        n_blanks = len(self._held) - len(text)
        first_word = next((word for word in self._first_words if self._held.startswith(word)), None)
        if first_word:
            self._end(first_word)
        elif opener and text.startswith(opener):
            self._drop(n_blanks + len(opener))
            self._start_reasoning()
        elif self._lead and text.startswith(self._lead):
            self._release(n_blanks + len(self._lead))
            self._phase = _Phase.ANSWER
        else:
            may_be_marker = any(marker and marker.startswith(text) for marker in (opener, self._lead))
            may_be_word = any(word.startswith(self._held) for word in self._first_words)
            if not (may_be_marker or may_be_word):
                self._phase = _Phase.ANSWER

    def _start_reasoning(self) -> None:
        self._phase = _Phase.REASONING
        self._reasoning.append("")
        if self._listener:
            self._listener.reasoning_started()

    def _scan_reasoning(self, thinking: ThinkingBlock) -> None:
        can_close = thinking.token is None or self._closer_token_at == self.released
        found = self._release_until((*self._end_markers, thinking.closer) if can_close else self._end_markers)
        if can_close and found == thinking.closer:
            self._drop(len(found))
            self._thinking, self._phase = None, _Phase.GAP
            if self._listener:
                self._listener.reasoning_ended(self._held)
        elif found:
            self._end(found)

    def _release_until(self, patterns: tuple[str, ...]) -> str | None:
        """Releases the text before the first pattern and returns that, or else all text that can't begin one."""
        found = [(self._held.find(pattern), pattern) for pattern in patterns if pattern in self._held]
        start, pattern = min(found) if found else (_start_of_partial_match(self._held, patterns), None)
        self._release(start)
        return pattern

    def _release(self, count: int) -> None:
        if count:
            pieces = self._reasoning if self.is_reasoning else self._answer
            pieces.append(self._held[:count])
            self._drop(count)

    def _drop(self, count: int) -> None:
        self._held = self._held[count:]
        self.released += count

    def _end(self, pattern: str) -> None:
        self._held = ""
        self.ended_by = self._stops.get(pattern, pattern)


def _start_of_partial_match(text: str, patterns: Iterable[str]) -> int:
    """Returns where the longest tail of `text` starts that is the beginning of a pattern, or else the text's length."""
    earliest = len(text)
    for pattern in patterns:
        start = text.find(pattern[0], max(0, len(text) - len(pattern)), earliest)
        while start >= 0 and not pattern.startswith(text[start:]):
            start = text.find(pattern[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
