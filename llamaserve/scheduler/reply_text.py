"""Turns a reply's bytes into text that is safe to show, and finds where that text ends."""

import codecs
from collections.abc import Iterable
from enum import Enum, auto

from llamaserve.core.jobs import TOKEN_MARK, Job

_FIRST_SURROGATE = 0xD800  # decoded text never holds one


class Phase(Enum):
    START = auto()  # too little text to tell whether the model thinks first
    THINKING = auto()
    GAP = auto()  # the whitespace between thinking and answer, which stop strings must not see
    ANSWER = auto()


class ReplyText:
    """Holds back half characters, and whatever could still become a stop string or an end marker."""

    def __init__(self, job: Job, at_line_start: bool) -> None:
        self._thinking = job.thinking
        self._lead = job.thinking.lead if job.thinking else ""  # which stop strings must not see
        self._stops = {stop: stop for stop in job.stop if stop}  # by how each can appear in the held text
        self._stand_ins: dict[str, str] = {}
        self._markers = (*job.ending.texts, *(f"\n{word}" for word in job.ending.line_starts))
        self._first_words = job.ending.line_starts if at_line_start else ()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._ready: list[str] = []
        self.phase = Phase.THINKING if job.thinking and job.thinking.starts_inside else Phase.START
        self.in_call = False  # a stop string there is part of an argument
        self.written = 0  # characters, held ones included
        self.released = 0
        self.ended_by: str | None = None

    @property
    def in_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, piece: bytes) -> None:
        self._append(self._decoder.decode(piece))

    def mark_closer(self) -> None:
        """The next piece is the token that begins the closer of the reasoning."""
        if self.phase is Phase.THINKING:
            self._append(TOKEN_MARK)

    def add_hidden(self, name: str) -> None:
        """A control token prints nothing, but a stop string may name it."""
        if name and name not in self._stand_ins and any(name in stop for stop in self._stops):
            self._stand_ins[name] = chr(_FIRST_SURROGATE + len(self._stand_ins))
            self._stops |= {self._with_stand_ins(stop): stop for stop in self._stops.values()}
        self._append(self._stand_ins.get(name, ""))

    def close(self) -> None:
        """Releases what was held for a match that can no longer come. Half a character is dropped."""
        if self.phase is Phase.START and self.ended_by is None:
            self.phase = Phase.ANSWER
            self._scan()
        self._release(len(self._held))

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        for stand_in in self._stand_ins.values():
            text = text.replace(stand_in, "")
        return text

    def _with_stand_ins(self, stop: str) -> str:
        for name, stand_in in self._stand_ins.items():
            stop = stop.replace(name, stand_in)
        return stop

    def _scan(self) -> bool:
        """Returns whether the phase changed, so that the held text needs another look."""
        before = self.phase
        match self.phase:
            case Phase.START:
                self._scan_start()
            case Phase.THINKING:
                assert self._thinking
                self._scan_for((*self._markers, self._thinking.marked_closer))
            case Phase.GAP:
                self._release(len(self._held) - len(self._held.lstrip()))
                if self._held:
                    self._first_words = tuple(marker[1:] for marker in self._markers if marker[0] == "\n")
                    self._thinking, self.phase = None, Phase.START
            case Phase.ANSWER:
                self._scan_for(self._markers if self.in_call else (*self._markers, *self._stops))
        return self.phase is not before

    def _scan_start(self) -> None:
        opener = self._thinking.opener if self._thinking else ""
        text = self._held.lstrip()
        if word := next((word for word in self._first_words if self._held.startswith(word)), None):
            self._end(0, word)
        elif opener and text.startswith(opener):
            self._release(len(self._held) - len(text) + len(opener))
            self.phase = Phase.THINKING
        elif self._lead and text.startswith(self._lead):
            self._release(len(self._held) - len(text) + len(self._lead))
            self.phase = Phase.ANSWER
        else:
            may_be_marker = any(marker and marker.startswith(text) for marker in (opener, self._lead))
            may_be_word = any(word.startswith(self._held) for word in self._first_words)
            if not (may_be_marker or may_be_word):
                self.phase = Phase.ANSWER

    def _scan_for(self, patterns: tuple[str, ...]) -> None:
        found = [(start, pattern) for pattern in patterns if (start := self._held.find(pattern)) >= 0]
        if not found:
            self._release(_start_of_partial_match(self._held, patterns))
            return
        start, pattern = min(found)
        if self.phase is Phase.THINKING and self._thinking and pattern == self._thinking.marked_closer:
            self._release(start + len(pattern))
            self.phase = Phase.GAP
        else:
            self._end(start, pattern)

    def _append(self, text: str) -> None:
        self._held += text
        self.written += len(text)
        while self.ended_by is None and self._scan():
            pass

    def _release(self, count: int) -> None:
        self._ready.append(self._held[:count])
        self._held = self._held[count:]
        self.released += count

    def _end(self, start: int, pattern: str) -> None:
        self._release(start)
        self._held, self.ended_by = "", self._stops.get(pattern, pattern)


def _start_of_partial_match(text: str, patterns: Iterable[str]) -> int:
    earliest = len(text)
    for pattern in patterns:
        start = text.find(pattern[0], max(0, len(text) - len(pattern)), earliest)
        while start >= 0 and not pattern.startswith(text[start:]):
            start = text.find(pattern[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
