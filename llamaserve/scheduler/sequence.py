"""One reply in progress: takes tokens, and decides when it is over."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llamaserve.core.events import Notice, StopCause, TokenLogprob, TokenProgress, Usage
from llamaserve.core.jobs import Finish, Job, Output, ThinkingBlock
from llamaserve.scheduler.backend import Pictures, Sampler, Spelling
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.loop_guard import LoopGuard
from llamaserve.scheduler.reply_text import Phase, ReplyText
from llamaserve.scheduler.tokens import MEDIA_ID, Media, Tokens

_FEW_TOKENS = 32
_PADDING = 3
_FORCED_TEXT_ODDS = 0.975  # the text is certain, but the model may join its end to what follows
_LAST_THOUGHT = "...\n\nTime is up. I will give the final answer now."


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int]
    chances: list[float]  # that the reply keeps this token and all before it
    is_wanted: bool = False  # it is checked even where that does not pay


class Sequence:
    slot: Slot  # while it runs
    last_step: int  # in which it ran, or joined

    def __init__(
        self,
        job: Job,
        choice: int,
        prompt: Tokens,
        sampler: Sampler,
        spelling: Spelling,
        context: int,
        prediction: list[int],
        skips_forced: bool,
        pictures: Pictures | None = None,
        notices: tuple[Notice, ...] = (),
        preamble: int = 0,
    ) -> None:
        self.job = job
        self.prompt = prompt
        self.prediction = prediction
        self.pictures = pictures
        self.preamble = preamble  # tokens before the first user's text
        self.tokens = prompt.copy()
        self.cached_tokens: int | None = None  # set when it first gets a slot
        self.is_streaming = False
        self.cause: StopCause | None = None
        self._choice = choice
        self._notices = notices
        self._sampler = sampler
        self._spelling = spelling
        self._context = context
        self._skips_forced = skips_forced and job.top_logprobs is None
        last = prompt.ids[-1]
        self._text = ReplyText(job, at_line_start=last != MEDIA_ID and spelling.piece(last).endswith(b"\n"))
        self._loop_guard = LoopGuard() if job.loop_guard else None
        self._closer: deque[int] | None = None  # what is left to write, once the thinking budget is spent
        self._logprobs: deque[tuple[int, int, TokenLogprob]] = deque()  # with where its text starts and ends
        self._stop_string: str | None = None
        self._reasoning_tokens = self._accepted = self._rejected = 0
        self._skip_ahead()

    @property
    def room(self) -> int:
        """How many more tokens the reply may have."""
        room = self._context - len(self.tokens)
        return room if self.job.max_tokens is None else min(room, self.job.max_tokens - self._generated)

    @property
    def depth(self) -> int:
        """How many of its tokens the model has read."""
        return len(self.slot.tokens)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.depth

    @property
    def unread_text(self) -> int:
        """Up to the next picture."""
        media = self.tokens.next_media(self.depth)
        return max(0, media.start - self.depth) if media else self.unread

    @property
    def media_at_hand(self) -> Media | None:
        """The picture that it reads next, if no text comes first."""
        return None if self.unread_text else self.tokens.next_media(self.depth)

    @property
    def awaits_pictures(self) -> bool:
        return self.pictures is not None and self.pictures.is_encoding

    @property
    def is_reading(self) -> bool:
        return not self.is_streaming or self.unread > _FEW_TOKENS

    def draft_from(self, guess: Draft, limit: int) -> Draft:
        """The text that the grammar forces, or else the part of `guess` that could be kept.

        A few hopeless guesses follow, which are taken only where they round a step up to a cheaper size.
        """
        if text := self._sampler.forced_text():
            tokens = self._spelling.spell(text)
            guess = Draft(tokens, [_FORCED_TEXT_ODDS**count for count in range(1, len(tokens) + 1)])
        useful = min(self._sampler.allows(guess.tokens), max(self.room - 1, 0))
        tokens = guess.tokens[:useful] + self.tokens.ids[-1:] * _PADDING
        chances = guess.chances[:useful] + [0.0] * _PADDING
        limit = min(limit, self._context - len(self.tokens))
        return Draft(tokens[:limit], chances[:limit], guess.is_wanted)

    def advance(self, first_row: int, draft: list[int]) -> int:
        """Samples one token, and one more for each drafted token that it confirms. Returns how many it confirmed."""
        confirmed = 0
        self._check_length()
        while not self.cause:
            token, logprob = self._sampler.choose(first_row + confirmed, self._certain_token())
            self._take(token, logprob)
            if confirmed == len(draft) or token != draft[confirmed]:
                break
            confirmed += 1
        self._accepted += confirmed
        self._rejected += len(draft) - confirmed
        self._skip_ahead()
        return confirmed

    def output(self) -> Output | None:
        finish = self._finish(self.cause) if self.cause else None
        text, logprobs = self._text.take(), self._shown_logprobs()
        is_first, self.is_streaming = not self.is_streaming, True
        if text or logprobs or finish or is_first:
            return Output(self.job.id, text, self._choice, logprobs, finish, progress=self._progress())
        return None

    def progress(self) -> list[Output]:
        """While it reads its prompt, for a job that asks."""
        is_wanted = self.job.reports_progress and not self.is_streaming
        return [Output(self.job.id, choice=self._choice, progress=self._progress())] if is_wanted else []

    def _progress(self) -> TokenProgress | None:
        read = min(self.depth, len(self.prompt))
        return TokenProgress(self._choice, self._usage(), read) if self.job.reports_progress else None

    def guesser(self) -> Callable[[Any], int]:
        return self._sampler.guesser()

    def reply_ids(self, start: int = 0) -> list[int]:
        return self.tokens.ids[len(self.prompt) + start :]

    @property
    def _generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def _skip_ahead(self) -> None:
        """Takes the tokens that leave the model no choice; they need no step of their own."""
        if self._skips_forced:
            while not self.cause and self.room > 0 and (token := self._certain_token()) is not None:
                self._sampler.impose(token)
                self._take(token, None)
                self._accepted += 1

    def _certain_token(self) -> int | None:
        thinking = self.job.thinking
        if thinking and thinking.budget is not None and self._text.phase is Phase.THINKING:
            is_spent = self._reasoning_tokens >= thinking.budget and not self._text.in_mid_character
            if is_spent and self._closer is None:
                self._closer = deque(self._closing_tokens(thinking))
        if self._closer:
            return self._closer.popleft()
        return self._sampler.forced()

    def _closing_tokens(self, thinking: ThinkingBlock) -> list[int]:
        """The tokens that end the reasoning when its budget is spent.

        After a bare closer in mid-sentence, a model tends to end its reply or to go on thinking. So the reasoning gets
        a last sentence, unless that would take most of the tokens that are left for the answer.
        """
        if not thinking.budget:
            return self._spelling.spell(thinking.closer)
        closing = thinking.before_closer + thinking.closer + thinking.after_closer
        with_sentence = self._spelling.spell(_LAST_THOUGHT + closing)
        return with_sentence if 2 * len(with_sentence) <= self.room else self._spelling.spell(closing)

    def _take(self, token: int, logprob: TokenLogprob | None) -> None:
        self.tokens.ids.append(token)
        if token in self.job.ending.tokens:
            self.cause = "end_token"
            return
        was_thinking, start = self._text.phase is Phase.THINKING, self._text.written
        self._write(token)
        self._reasoning_tokens += was_thinking or self._text.phase is Phase.THINKING
        if logprob:
            self._logprobs.append((start, self._text.written, logprob))
        if self.cause:
            return
        if self._sampler.complete:
            self.cause = "grammar"
        elif self._loop_guard and self._loop_guard.trips_on(token):
            self.cause = "loop"
        else:
            self._check_length()

    def _write(self, token: int) -> None:
        piece, text = self._spelling.piece(token), self._text
        text.in_call |= self._sampler.in_call  # the tokens that begin and end a call both count as part of it
        if self.job.thinking and token == self.job.thinking.token:
            text.mark_closer()
        if token in self.job.visible_tokens or not self._spelling.is_control(token):
            text.add(piece)
        else:
            text.add_hidden(piece.decode(errors="replace"))
        text.in_call = self._sampler.in_call
        self._note_ending()

    def _note_ending(self) -> None:
        text = self._text.ended_by
        if text in self.job.stop:
            self.cause, self._stop_string = "stop_string", text
        elif text is not None:
            self.cause = "end_token"

    def _check_length(self) -> None:
        if self.room <= 0 and not self.cause:
            self.cause = "max_tokens" if self._generated == self.job.max_tokens else "context_full"

    def _shown_logprobs(self) -> tuple[TokenLogprob, ...]:
        """A token's logprob waits with its text, or it would give away part of a stop string."""
        shown, released = [], self._text.released
        while self._logprobs:
            start, end, logprob = self._logprobs[0]
            if end > released and not (self.cause and start < released):
                break
            shown.append(logprob)
            self._logprobs.popleft()
        return tuple(shown)

    def _finish(self, cause: StopCause) -> Finish:
        self._text.close()
        self._note_ending()
        is_thinking, reply = self._text.phase is Phase.THINKING, tuple(self.reply_ids())
        return Finish(
            self.cause or cause,
            self._usage(),
            self._stop_string,
            is_thinking,
            reply,
            self._notices,
            end_text=None if self._stop_string else self._text.ended_by,
            budget_spent=self._closer is not None,
        )

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens or 0,
            completion_tokens=self._generated,
            reasoning_tokens=self._reasoning_tokens,
            accepted_draft_tokens=self._accepted,
            rejected_draft_tokens=self._rejected,
        )
