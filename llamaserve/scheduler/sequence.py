"""One reply in progress: its tokens, how they are sampled and verified, and when it is over."""

from collections import deque
from dataclasses import dataclass

from llamaserve.core.events import Notice, StopCause, TokenLogprob, TokenProgress, Usage
from llamaserve.core.jobs import Finish, Job, Output, ThinkingBlock
from llamaserve.scheduler.backend import Pictures, Sampler, Tokenizer
from llamaserve.scheduler.caching.checkpoints import Preamble
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.loop_guard import LoopGuard
from llamaserve.scheduler.reply_text import ReplyText
from llamaserve.scheduler.tokens import MEDIA_ID, Media, Tokens

# These four were chosen by hand.
_LONG_PREFILL = 256  # tokens
_MAX_DECODE_TOKENS = 32  # pending tokens, such as forced ones, up to which a reply still counts as decoding
_PADDING = 3  # tokens; enough to reach the kernels' next group of four
_FORCED_TEXT_PROB = 0.975  # for each token. The text is certain, but the model may join its end to what follows.
_LAST_THOUGHT = "...\n\nTime is up. I will give the final answer now."


@dataclass(frozen=True, slots=True)
class Draft:
    """Speculated tokens, which the next step verifies."""

    tokens: list[int]
    probs: list[float]  # for each, the probability that it and all before it are accepted
    is_required: bool = False  # it is verified even where that does not pay


class Sequence:
    """A prompt and the reply so far. Its first `n_past` tokens are in the KV cache, and the rest are pending."""

    slot: Slot  # while it runs
    last_step: int  # the latest step in which it ran, or was admitted

    def __init__(
        self,
        job: Job,
        choice: int,
        prompt: Tokens,
        sampler: Sampler,
        tokenizer: Tokenizer,
        context: int,
        *,
        prediction: list[int],
        jumps_forward: bool,
        pictures: Pictures | None = None,
        notices: tuple[Notice, ...] = (),
        preamble: Preamble | None = None,
    ) -> None:
        self.job = job
        self.prompt = prompt
        self.sampler = sampler
        self.prediction = prediction  # what the client expects the reply to be, for drafts
        self.pictures = pictures
        self.preamble = preamble or Preamble()
        self.tokens = prompt.copy()
        self._choice = choice
        self._notices = notices
        self._tokenizer = tokenizer
        self._context = context
        self._jumps_forward = jumps_forward and job.top_logprobs is None
        at_line_start = prompt.ids[-1] != MEDIA_ID and tokenizer.piece(prompt.ids[-1]).endswith(b"\n")
        self._text = ReplyText(job, at_line_start, listener=sampler)
        self._loop_guard = LoopGuard() if job.loop_guard else None
        self._closing: deque[int] | None = None  # the tokens still to be forced, once the thinking budget is spent
        self._logprobs: deque[tuple[int, int, TokenLogprob]] = deque()  # each with where its text starts and ends
        self._cached_tokens: int | None = None  # set when it first gets a slot
        self._has_sampled = False
        self._stop_cause: StopCause | None = None
        self._stop_string: str | None = None
        self._reasoning_tokens = self._accepted_drafts = self._rejected_drafts = 0
        self._jump_forward()

    @property
    def remaining_tokens(self) -> int:
        """How many more tokens the reply may have, within the context and `max_tokens`."""
        remaining = self._context - len(self.tokens)
        return remaining if self.job.max_tokens is None else min(remaining, self.job.max_tokens - self._n_generated)

    @property
    def n_past(self) -> int:
        return len(self.slot.tokens)

    @property
    def n_pending(self) -> int:
        return len(self.tokens) - self.n_past

    @property
    def n_pending_text(self) -> int:
        """How many pending tokens come before the next picture."""
        media = self.tokens.next_media(self.n_past)
        return max(0, media.start - self.n_past) if media else self.n_pending

    @property
    def next_media(self) -> Media | None:
        """The picture that must be prefilled next, or None if text comes first."""
        return None if self.n_pending_text else self.tokens.next_media(self.n_past)

    @property
    def is_prefill(self) -> bool:
        """Whether it is working through its prompt, or through many tokens that it lost to a preemption."""
        return not self._has_sampled or self.n_pending > _MAX_DECODE_TOKENS

    @property
    def waits_for_pictures(self) -> bool:
        return self.pictures is not None and self.pictures.is_encoding

    def request_pictures(self, n_cached: int) -> bool:
        """Has the pictures past the first `n_cached` tokens encoded, and returns whether they are all ready."""
        if not self.pictures:
            return True
        self.pictures.encode_from(n_cached)
        return not self.pictures.is_encoding and not self.pictures.error

    def start(self, slot: Slot, step: int) -> None:
        """Begins to run in a slot, or resumes after a preemption."""
        self.slot, self.last_step = slot, step
        slot.prompt_length = len(self.prompt)
        if self._cached_tokens is None:
            self._cached_tokens = min(self.n_past, len(self.prompt))

    def fit_draft(self, draft: Draft, limit: int) -> Draft:
        """Returns the text that the grammar forces as a draft, or else the part of `draft` that could be accepted.

        Padding with a probability of 0 follows, which is used only where it rounds a step up to a cheaper size.
        """
        if text := self.sampler.forced_text():
            tokens = self._tokenizer.tokenize_continuation(text)
            draft = Draft(tokens, [_FORCED_TEXT_PROB**count for count in range(1, len(tokens) + 1)])
        useful = min(self.sampler.count_allowed(draft.tokens), max(self.remaining_tokens - 1, 0))
        tokens = draft.tokens[:useful] + self.tokens.ids[-1:] * _PADDING
        probs = draft.probs[:useful] + [0.0] * _PADDING
        limit = min(limit, self._context - len(self.tokens))
        return Draft(tokens[:limit], probs[:limit], draft.is_required)

    def sample_and_verify(self, first_row: int, draft: list[int]) -> int:
        """Samples one token, and one more each time that the sample equals the draft. Returns how many it accepted."""
        n_accepted = 0
        self._stop_if_out_of_tokens()
        while not self._stop_cause:
            token, logprob = self.sampler.sample(first_row + n_accepted, self._next_forced_token())
            self._append(token, logprob)
            if n_accepted == len(draft) or token != draft[n_accepted]:
                break
            n_accepted += 1
        self._accepted_drafts += n_accepted
        self._rejected_drafts += len(draft) - n_accepted
        self._jump_forward()
        return n_accepted

    def take_output(self) -> Output | None:
        """Returns what can be sent since the last call, or None if that is nothing. The first is always sent."""
        finish = self._finish(self._stop_cause) if self._stop_cause else None
        reasoning, text = self._text.take()
        logprobs = self._take_logprobs()
        if self._has_sampled and reasoning is None and not (text or logprobs or finish):
            return None
        self._has_sampled = True
        progress = self._progress() if self.job.reports_progress else None
        return Output(
            self.job.id,
            text,
            self._choice,
            logprobs,
            finish,
            reasoning,
            progress=progress,
            reply_tokens=self._n_generated,
        )

    def prefill_progress(self) -> list[Output]:
        """Returns an output that says how much of the prompt is prefilled, or none unless the job asks for it."""
        is_long = len(self.prompt) - (self._cached_tokens or 0) > _LONG_PREFILL
        if self._has_sampled or not (self.job.reports_progress or (self.job.reports_long_prefill and is_long)):
            return []
        return [Output(self.job.id, choice=self._choice, progress=self._progress())]

    def reply_ids(self, start: int = 0) -> list[int]:
        return self.tokens.ids[len(self.prompt) + start :]

    @property
    def _n_generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def _progress(self) -> TokenProgress:
        return TokenProgress(self._choice, self._usage(), min(self.n_past, len(self.prompt)))

    def _jump_forward(self) -> None:
        """Appends the tokens that leave the model no choice, so that they need no step of their own."""
        while self._jumps_forward and not self._stop_cause and self.remaining_tokens > 0:
            token = self._next_forced_token()
            if token is None:
                return
            self.sampler.force(token)
            self._append(token, None)
            self._accepted_drafts += 1

    def _next_forced_token(self) -> int | None:
        """Returns the token that a spent thinking budget or the grammar forces next, which the caller must append."""
        thinking = self.job.thinking
        if thinking and thinking.budget is not None and self._text.is_reasoning and self._closing is None:
            is_spent = self._reasoning_tokens >= thinking.budget
            if is_spent and not self._text.in_mid_character:
                self._closing = deque(self._closing_tokens(thinking))
        if self._closing:
            return self._closing.popleft()
        return self.sampler.forced_token()

    def _closing_tokens(self, thinking: ThinkingBlock) -> list[int]:
        """Returns the tokens that end the reasoning when its budget is spent.

        After a bare closer in mid-sentence, a model tends to end its reply or to go on thinking. So the reasoning gets
        a last sentence, unless that would take most of the tokens that are left for the answer.
        """
        tokenize = self._tokenizer.tokenize_continuation
        if not thinking.budget:
            return tokenize(thinking.closer)
        closing = thinking.before_closer + thinking.closer + thinking.after_closer
        with_sentence = tokenize(_LAST_THOUGHT + closing)
        return with_sentence if 2 * len(with_sentence) <= self.remaining_tokens else tokenize(closing)

    def _append(self, token: int, logprob: TokenLogprob | None) -> None:
        """Adds a token to the reply, and checks each rule that can end it."""
        self.tokens.ids.append(token)
        if token in self.job.ending.tokens:
            self._stop_cause = "end_token"
            return
        was_reasoning, start = self._text.is_reasoning, self._text.written
        self._detokenize(token)
        if was_reasoning or self._text.is_reasoning:
            self._reasoning_tokens += 1
        if logprob:
            self._logprobs.append((start, self._text.written, logprob))
        self._stop_if_text_ended()
        if self._stop_cause:
            return
        if self.sampler.is_complete:
            self._stop_cause = "grammar"
        elif self._loop_guard and self._loop_guard.completes_loop(token):
            self._stop_cause = "loop"
        else:
            self._stop_if_out_of_tokens()

    def _detokenize(self, token: int) -> None:
        piece, text = self._tokenizer.piece(token), self._text
        text.in_call |= self.sampler.in_call  # the tokens that begin and end a call both count as part of it
        if self.job.thinking and token == self.job.thinking.token:
            text.expect_closer()
        if token in self.job.visible_tokens or not self._tokenizer.is_control(token):
            text.add(piece)
        else:
            text.add_hidden(piece.decode(errors="replace"))
        text.in_call = self.sampler.in_call

    def _stop_if_text_ended(self) -> None:
        matched = self._text.ended_by
        if matched in self.job.stop:
            self._stop_cause, self._stop_string = "stop_string", matched
        elif matched is not None:
            self._stop_cause = "end_token"

    def _stop_if_out_of_tokens(self) -> None:
        if self.remaining_tokens <= 0 and not self._stop_cause:
            self._stop_cause = "max_tokens" if self._n_generated == self.job.max_tokens else "context_full"

    def _take_logprobs(self) -> tuple[TokenLogprob, ...]:
        """Returns the logprobs of the tokens whose text is released. The others could give away a stop string."""
        taken, released = [], self._text.released
        while self._logprobs:
            start, end, logprob = self._logprobs[0]
            is_cut_by_the_end = self._stop_cause and start < released
            if end > released and not is_cut_by_the_end:
                break
            taken.append(logprob)
            self._logprobs.popleft()
        return tuple(taken)

    def _finish(self, cause: StopCause) -> Finish:
        """Releases the held text, in which a stop string may yet turn up, and sums the reply up."""
        self._text.close()
        self._stop_if_text_ended()
        return Finish(
            self._stop_cause or cause,
            self._usage(),
            self._stop_string,
            still_thinking=self._text.is_reasoning,
            tokens=tuple(self.reply_ids()),
            notices=self._notices,
            end_text=None if self._stop_string else self._text.ended_by,
            budget_spent=self._closing is not None,
        )

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=len(self.prompt),
            cached_tokens=self._cached_tokens or 0,
            completion_tokens=self._n_generated,
            reasoning_tokens=self._reasoning_tokens,
            accepted_draft_tokens=self._accepted_drafts,
            rejected_draft_tokens=self._rejected_drafts,
        )
