"""The scheduler's `Sampler`: bias, then llama.cpp's chain, and that again under a mask if its token is not allowed."""

import ctypes
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import llama_cpp
import numpy as np

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice, TokenLogprob
from llamaserve.core.jobs import Job
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.sampling.bad_words import BadWords
from llamaserve.llama.sampling.call_mask import CallMask
from llamaserve.llama.sampling.chains import GREEDY_BELOW, Chains
from llamaserve.llama.sampling.grammars import Grammars
from llamaserve.llama.sampling.masks import Course, GrammarMask, Mask
from llamaserve.llama.sampling.shared_noise import SharedNoise
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.scheduler.tokens import Tokens

_MOST_BIAS = 1e6  # more could overflow when divided by a low temperature
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Samplers:
    """What one model's samplers share."""

    def __init__(self, backend: LlamaBackend, vocabulary: Vocabulary, shares_noise: bool = False) -> None:
        self.shares_noise = shares_noise  # with a draft model or an MTP head
        self.backend = backend
        self.vocabulary = vocabulary
        self.chains = Chains(vocabulary, backend.context)
        self.bans = dict.fromkeys(vocabulary.suppressed(), -np.inf)
        self._grammars = Grammars(vocabulary)
        self._every_token = np.zeros(vocabulary.size, _CANDIDATE)
        self._every_token["id"] = np.arange(vocabulary.size)
        self._candidates = self._every_token.copy()

    def mask(self, job: Job) -> Mask:
        if not (grammar := job.grammar):
            return Mask()
        alphabet = self._grammars.alphabet(job)
        if grammar.triggers:
            try:
                return CallMask(self._grammars.matcher(grammar, job), alphabet, grammar.triggers, job.thinking)
            except InvalidRequest as error:  # too large as a whole, though each schema compiles
                return _no_call_mask(error)
        courses = [
            Course(self._grammars.matcher(each, job), each.is_calls) for each in (grammar, grammar.answer) if each
        ]
        return GrammarMask(courses, alphabet, grammar.prefers_answer, self._grammars.empty_thought(job))

    def propose(self, chain: Any, logits: np.ndarray, noise: SharedNoise | None, place: int) -> int:
        """Samples as the engine does, except that the chain does not count the token as taken."""
        candidates = self._candidates[: len(logits)]  # a drafter's vocabulary may be a little shorter or longer
        np.copyto(self._candidates.view(np.uint8), self._every_token.view(np.uint8))
        candidates["logit"] = logits[: len(candidates)]
        array = llama_cpp.llama_token_data_array(
            candidates.ctypes.data_as(llama_cpp.llama_token_data_p), len(candidates), -1, False
        )
        llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
        if noise:
            return noise.choose(place, candidates["id"][: array.size], candidates["logit"][: array.size])
        return int(array.data[array.selected].id)


class LlamaSampler:
    def __init__(self, shared: Samplers, job: Job, prompt: Tokens, bias: dict[int, float], seed: int | None) -> None:
        bias = bias | shared.bans
        self._backend, self._vocabulary = shared.backend, shared.vocabulary
        self._top_logprobs = job.top_logprobs
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array([-np.inf if value < -_MOST_BIAS else min(_MOST_BIAS, value) for value in bias.values()])
        self._propose = shared.propose
        self._mask = shared.mask(job)
        self.notices = self._mask.notices
        self._bad_words = BadWords(job.bad_words) if job.bad_words else None
        is_random = job.sampling.temperature >= GREEDY_BELOW and not job.sampling.mirostat
        self._noise = SharedNoise(seed) if shared.shares_noise and is_random else None
        self._place = 0
        self._takes_any = not (job.grammar or job.bad_words or self._noise)
        self._chain = shared.chains.build(job.sampling, prompt.text_ids, seed)
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)

    @property
    def complete(self) -> bool:
        return self._mask.complete

    @property
    def in_call(self) -> bool:
        return self._mask.in_call

    def forced(self) -> int | None:
        return self._mask.forced()

    def forced_text(self) -> str:
        return self._mask.forced_text()

    def allows(self, tokens: list[int]) -> int:
        return self._mask.allows(tokens) if tokens else 0

    def choose(self, row: int, imposed: int | None) -> tuple[int, TokenLogprob | None]:
        logprobs = None if self._top_logprobs is None else _log_softmax(self._backend.logits(row))
        if imposed is None:
            token = self._sample(row)
        else:
            self.impose(token := imposed)
        return token, None if logprobs is None else self._report(token, logprobs)

    def impose(self, token: int) -> None:
        if not self._mask.take(token):
            raise InvalidRequest("The reply could not be held to the schema or grammar.")
        self._accept(token)

    def guesser(self) -> Callable[[np.ndarray], int]:
        chain, places = llama_cpp.llama_sampler_clone(self._chain), itertools.count(self._place)

        def guess(logits: np.ndarray) -> int:
            is_known = self._biased < len(logits)
            logits[self._biased[is_known]] += self._bias[is_known]
            token = self._propose(chain, logits, self._noise, next(places)) if logits.max() > -np.inf else 0  # NaN too
            llama_cpp.llama_sampler_accept(chain, token)
            return token

        weakref.finalize(guess, llama_cpp.llama_sampler_free, chain)
        return guess

    def _accept(self, token: int) -> None:
        self._place += 1
        llama_cpp.llama_sampler_accept(self._chain, token)
        if self._bad_words:
            self._bad_words.add(self._vocabulary.piece(token))

    def _sample(self, row: int) -> int:
        if len(self._bias):
            self._backend.logits(row)[self._biased] += self._bias
            _check_that_any_is_left(self._backend.logits(row))
        if self._takes_any:
            return self._backend.sample(self._chain, row)  # the chain accepts its own choice
        logits = self._backend.logits(row)
        while True:
            token = self._propose(self._chain, logits, self._noise, self._place)
            if self._bad_words and self._bad_words.completed_by(self._vocabulary.piece(token)):
                logits[token] = -np.inf
            elif self._mask.take(token):
                self._accept(token)
                return token
            else:
                logits[token] = -np.inf
                self._mask.apply(logits)
            _check_that_any_is_left(logits)

    def _report(self, token: int, logprobs: np.ndarray) -> TokenLogprob:
        def entry(token: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            return TokenLogprob(token, self._vocabulary.piece(token), float(logprobs[token]), top)

        count = min(self._top_logprobs or 0, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        return entry(token, tuple(sorted(map(entry, best), key=lambda entry: -entry.logprob)))


def _no_call_mask(error: InvalidRequest) -> Mask:
    mask = Mask()
    message = f"Calls were checked only after they were written. Send fewer or simpler tools. {error.message}"
    mask.notices = (Notice("tools_not_enforced", message),)
    return mask


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    logprobs: np.ndarray = np.fmax(shifted - np.log(np.exp(shifted).sum()), _IMPOSSIBLE)
    return logprobs


def _check_that_any_is_left(logits: np.ndarray) -> None:
    if logits.max() == -np.inf:
        message = "No token may come next: `logit_bias`, `bad_words` and the grammar ban them all. Ban fewer."
        raise InvalidRequest(message, "logit_bias")
