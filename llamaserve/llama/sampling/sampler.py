"""The scheduler's `Sampler`: bias, then llama.cpp's chain, and that again under a mask if its token is not allowed."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import llama_cpp
import numpy as np

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import TokenLogprob
from llamaserve.core.jobs import Job
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.sampling.chains import GREEDY_BELOW, ChainBuilder
from llamaserve.llama.sampling.masks import Mask
from llamaserve.llama.sampling.shared_noise import SharedNoise
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.scheduler.tokens import Tokens

if TYPE_CHECKING:
    from llamaserve.llama.sampling.grammars import GrammarCompiler

_MAX_BIAS = 1e6  # more could overflow when divided by a low temperature
_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])  # llama_token_data
_MIN_LOGPROB = -9999.0  # JSON has no infinity


class SamplerFactory:
    """Makes one model's samplers. It runs on the answering thread, and they then run on the main one."""

    def __init__(self, backend: LlamaBackend, vocabulary: Vocabulary, *, has_draft_source: bool) -> None:
        self._backend, self._vocabulary, self._has_draft_source = backend, vocabulary, has_draft_source
        self._chains = ChainBuilder(vocabulary, backend.context)
        self._bans = dict.fromkeys(vocabulary.suppressed_tokens(), -np.inf)
        self._candidates = _Candidates(vocabulary.size)

    def make(self, job: Job, prompt: Tokens, bias: dict[int, float], seed: int | None) -> "LlamaSampler":
        mask = self._grammars.mask(job.grammar, job) if job.grammar else Mask()
        is_random = job.sampling.temperature >= GREEDY_BELOW and not job.sampling.mirostat
        noise = SharedNoise(seed) if self._has_draft_source and is_random else None
        chain = self._chains.build(job.sampling, prompt.text_ids, seed)
        bias = bias | self._bans
        return LlamaSampler(self._backend, self._vocabulary, self._candidates, job, chain, mask, bias, noise)

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from llamaserve.llama.sampling.grammars import GrammarCompiler  # so that a load does not wait for llguidance

        return GrammarCompiler(self._vocabulary)


class LlamaSampler:
    """See `Sampler` for what its methods do."""

    def __init__(
        self,
        backend: LlamaBackend,
        vocabulary: Vocabulary,
        candidates: "_Candidates",
        job: Job,
        chain: Any,
        mask: Mask,
        bias: dict[int, float],
        noise: SharedNoise | None,
    ) -> None:
        self._backend, self._vocabulary, self._candidates = backend, vocabulary, candidates
        self._chain, self._mask, self._noise = chain, mask, noise
        weakref.finalize(self, llama_cpp.llama_sampler_free, chain)
        self._top_logprobs = job.top_logprobs
        self._biased_ids = np.array(list(bias), np.intp)
        self._bias = np.array([-np.inf if value < -_MAX_BIAS else min(_MAX_BIAS, value) for value in bias.values()])
        self._bad_words = _BadWords(job.bad_words) if job.bad_words else None
        self._chain_decides_alone = not (job.grammar or job.bad_words or noise)
        self._n_accepted = 0
        self.notices = mask.notices
        self.forced_token, self.forced_text = mask.forced_token, mask.forced_text
        self.reasoning_started, self.reasoning_ended = mask.reasoning_started, mask.reasoning_ended

    @property
    def is_complete(self) -> bool:
        return self._mask.is_complete

    @property
    def in_call(self) -> bool:
        return self._mask.in_call

    def count_allowed(self, tokens: list[int]) -> int:
        return self._mask.count_allowed(tokens) if tokens else 0

    def sample(self, row: int, forced: int | None) -> tuple[int, TokenLogprob | None]:
        logprobs = None if self._top_logprobs is None else _log_softmax(self._backend.logits(row))  # before any bias
        if forced is not None:
            self.force(forced)
        token = self._sample_allowed(row) if forced is None else forced
        return token, None if logprobs is None else self._token_logprob(token, logprobs)

    def force(self, token: int) -> None:
        if not self._mask.try_accept(token):
            raise InvalidRequest("The reply could not be held to the schema or grammar.")
        self._accept(token)

    def draft_sampler(self) -> Callable[[np.ndarray], int]:
        chain = llama_cpp.llama_sampler_clone(self._chain)
        positions = itertools.count(self._n_accepted)

        def sample(logits: np.ndarray) -> int:
            is_known = self._biased_ids < len(logits)
            logits[self._biased_ids[is_known]] += self._bias[is_known]
            is_usable = logits.max() > -np.inf  # False for NaN too
            token = self._candidates.choose(chain, logits, self._noise, next(positions)) if is_usable else 0
            llama_cpp.llama_sampler_accept(chain, token)
            return token

        weakref.finalize(sample, llama_cpp.llama_sampler_free, chain)
        return sample

    def _sample_allowed(self, row: int) -> int:
        """Samples until a token passes the bad words and the mask, and accepts that one."""
        if len(self._bias):
            self._backend.logits(row)[self._biased_ids] += self._bias
            _raise_if_all_banned(self._backend.logits(row))
        if self._chain_decides_alone:
            return self._backend.sample(self._chain, row)
        logits = self._backend.logits(row)
        while True:
            token = self._candidates.choose(self._chain, logits, self._noise, self._n_accepted)
            if self._bad_words and self._bad_words.completed_by(self._vocabulary.piece(token)):
                logits[token] = -np.inf
            elif self._mask.try_accept(token):
                self._accept(token)
                return token
            else:
                logits[token] = -np.inf
                self._mask.apply(logits)
            _raise_if_all_banned(logits)

    def _accept(self, token: int) -> None:
        self._n_accepted += 1
        llama_cpp.llama_sampler_accept(self._chain, token)
        if self._bad_words:
            self._bad_words.add(self._vocabulary.piece(token))

    def _token_logprob(self, token: int, logprobs: np.ndarray) -> TokenLogprob:
        def entry(token: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            return TokenLogprob(token, self._vocabulary.piece(token), float(logprobs[token]), top)

        count = min(self._top_logprobs or 0, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        return entry(token, tuple(sorted(map(entry, best), key=lambda entry: -entry.logprob)))


class _Candidates:
    """The one array of candidate tokens, which all of a model's samplers reuse."""

    def __init__(self, n_vocab: int) -> None:
        self._blank = np.zeros(n_vocab, _TOKEN_DATA)
        self._blank["id"] = np.arange(n_vocab)
        self._array = self._blank.copy()

    def choose(self, chain: Any, logits: np.ndarray, noise: SharedNoise | None, position: int) -> int:
        """Samples as `llama_sampler_sample` does, except that the chain does not accept the token."""
        candidates = self._array[: len(logits)]  # a drafter's vocabulary may be a little shorter or longer
        np.copyto(self._array.view(np.uint8), self._blank.view(np.uint8))
        candidates["logit"] = logits[: len(candidates)]
        array = llama_cpp.llama_token_data_array(
            candidates.ctypes.data_as(llama_cpp.llama_token_data_p), len(candidates), -1, False
        )
        llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
        if noise:
            return noise.choose(position, candidates["id"][: array.size], candidates["logit"][: array.size])
        return int(array.data[array.selected].id)


class _BadWords:
    """Texts that a reply may not hold, in whatever tokens."""

    def __init__(self, words: Iterable[str]) -> None:
        self._words = [word.encode() for word in words]
        self._longest = max(map(len, self._words))
        self._tail = b""  # of the reply

    def completed_by(self, piece: bytes) -> bool:
        text = self._tail + piece
        return any(text.find(word, max(0, len(self._tail) - len(word) + 1)) >= 0 for word in self._words)

    def add(self, piece: bytes) -> None:
        self._tail = (self._tail + piece)[-self._longest :]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    logprobs: np.ndarray = np.fmax(shifted - np.log(np.exp(shifted).sum()), _MIN_LOGPROB)
    return logprobs


def _raise_if_all_banned(logits: np.ndarray) -> None:
    if logits.max() == -np.inf:
        message = "No token may come next: `logit_bias`, `bad_words` and the grammar ban them all. Ban fewer."
        raise InvalidRequest(message, "logit_bias")
