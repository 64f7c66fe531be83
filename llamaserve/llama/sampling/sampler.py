"""The scheduler's `Sampler`: bias, then the grammar's mask, then llama.cpp's chain."""

import weakref

import llama_cpp
import numpy as np

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import TokenLogprob
from llamaserve.core.jobs import Job
from llamaserve.engine.tokens import Tokens
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.sampling.chains import Chains
from llamaserve.llama.sampling.masks import Masks
from llamaserve.llama.vocabulary import Vocabulary

_MOST_BIAS = 1e6  # more could overflow when divided by a low temperature
_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Samplers:
    """What one model's samplers share."""

    def __init__(self, backend: LlamaBackend, vocabulary: Vocabulary) -> None:
        self.backend = backend
        self.vocabulary = vocabulary
        self.chains = Chains(vocabulary, backend.context)
        self.masks = Masks(vocabulary)
        self.bans = dict.fromkeys(vocabulary.suppressed(), -np.inf)


class LlamaSampler:
    def __init__(self, shared: Samplers, job: Job, prompt: Tokens, bias: dict[int, float], seed: int | None) -> None:
        bias = bias | shared.bans
        self._backend, self._vocabulary = shared.backend, shared.vocabulary
        self._top_logprobs = job.top_logprobs
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array([-np.inf if value < -_MOST_BIAS else min(_MOST_BIAS, value) for value in bias.values()])
        self._mask = shared.masks.compile(job) if job.grammar else None
        self._chain = shared.chains.build(job.sampling, prompt.text_ids, seed)
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)

    @property
    def complete(self) -> bool:
        return self._mask is not None and self._mask.complete

    def forced(self) -> int | None:
        return self._mask.forced() if self._mask else None

    def forced_text(self) -> str:
        return self._mask.forced_text() if self._mask else ""

    def allows(self, tokens: list[int]) -> int:
        return self._mask.allows(tokens) if self._mask and tokens else len(tokens)

    def choose(self, row: int, imposed: int | None) -> tuple[int, TokenLogprob | None]:
        logprobs = None if self._top_logprobs is None else _log_softmax(self._backend.logits(row))
        if imposed is None:
            token = self._sample(row)
        else:
            self.impose(token := imposed)
        return token, None if logprobs is None else self._report(token, logprobs)

    def impose(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._chain, token)
        if self._mask:
            self._mask.accept(token)

    def _sample(self, row: int) -> int:
        if len(self._bias):
            self._backend.logits(row)[self._biased] += self._bias
        if self._mask:
            self._mask.apply(self._backend.logits(row))
        if len(self._bias) and self._backend.logits(row).max() == -np.inf:
            raise InvalidRequest("`logit_bias` bans every token that could come next. Ban fewer.", "logit_bias")
        token = self._backend.sample(self._chain, row)  # the chain accepts its own choice
        if self._mask:
            self._mask.accept(token)
        return token

    def _report(self, token: int, logprobs: np.ndarray) -> TokenLogprob:
        def entry(token: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            return TokenLogprob(token, self._vocabulary.piece(token), float(logprobs[token]), top)

        count = min(self._top_logprobs or 0, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        return entry(token, tuple(sorted(map(entry, best), key=lambda entry: -entry.logprob)))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    logprobs: np.ndarray = np.fmax(shifted - np.log(np.exp(shifted).sum()), _IMPOSSIBLE)
    return logprobs
