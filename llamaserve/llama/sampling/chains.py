"""Builds llama.cpp's sampler chain for a job, in llama-server's order."""

import ctypes
from collections.abc import Iterator
from typing import Any

import llama_cpp

from llamaserve.core.sampling import Sampling
from llamaserve.llama.vocabulary import Vocabulary

GREEDY_BELOW = 1e-4  # dividing by less overflows the logits
_MIN_XTC_THRESHOLD = 1e-30  # at 0, XTC counts banned tokens among the top choices
_MIROSTAT_CANDIDATES = 100  # llama-server's value


class ChainBuilder:
    def __init__(self, vocabulary: Vocabulary, context: int) -> None:
        self._vocabulary = vocabulary
        self._context = context
        self._dry: tuple[object, Any] = None, None  # settings and sampler; building one scans the vocabulary

    def build(self, sampling: Sampling, prompt: list[int], seed: int | None) -> Any:
        """Returns a new chain whose penalties have seen the prompt. The caller must free it."""
        seed = llama_cpp.LLAMA_DEFAULT_SEED if seed is None else seed % llama_cpp.LLAMA_DEFAULT_SEED
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        for sampler in (*self._penalties(sampling, prompt), *self._filters_and_choice(sampling, seed)):
            llama_cpp.llama_sampler_chain_add(chain, sampler)
        return chain

    def _penalties(self, sampling: Sampling, prompt: list[int]) -> Iterator[Any]:
        n_vocab = self._vocabulary.size
        window = self._window(sampling.repeat_last_n)
        if sampling.repeat_penalty != 1 and window:
            repeats = llama_cpp.llama_sampler_init_penalties(n_vocab, window, sampling.repeat_penalty, 0, 0)
            yield _after_accepting(repeats, prompt[-window:])
        if sampling.frequency_penalty or sampling.presence_penalty:  # over the whole reply alone, as OpenAI has them
            yield llama_cpp.llama_sampler_init_penalties(
                n_vocab, self._context, 1, sampling.frequency_penalty, sampling.presence_penalty
            )
        window = self._window(sampling.dry_penalty_last_n)
        if sampling.dry_multiplier and window:
            yield _after_accepting(self._new_dry(sampling, window), prompt[-window:])

    def _filters_and_choice(self, sampling: Sampling, seed: int) -> Iterator[Any]:
        if sampling.temperature < GREEDY_BELOW:
            yield llama_cpp.llama_sampler_init_greedy()
        elif sampling.mirostat:
            yield llama_cpp.llama_sampler_init_temp(sampling.temperature)
            yield self._mirostat(sampling, seed)
        else:
            yield llama_cpp.llama_sampler_init_top_n_sigma(sampling.top_n_sigma or -1)
            yield llama_cpp.llama_sampler_init_top_k(sampling.top_k)
            yield llama_cpp.llama_sampler_init_typical(sampling.typical_p, 1)
            yield llama_cpp.llama_sampler_init_top_p(sampling.top_p, 1)
            yield llama_cpp.llama_sampler_init_min_p(sampling.min_p, 1)
            threshold = max(sampling.xtc_threshold, _MIN_XTC_THRESHOLD)
            yield llama_cpp.llama_sampler_init_xtc(sampling.xtc_probability, threshold, 1, seed)
            yield _temperature(sampling)
            yield llama_cpp.llama_sampler_init_dist(seed)

    def _mirostat(self, sampling: Sampling, seed: int) -> Any:
        tau, eta = sampling.mirostat_tau, sampling.mirostat_eta
        if sampling.mirostat == 2:
            return llama_cpp.llama_sampler_init_mirostat_v2(seed, tau, eta)
        return llama_cpp.llama_sampler_init_mirostat(self._vocabulary.size, seed, tau, eta, _MIROSTAT_CANDIDATES)

    def _new_dry(self, sampling: Sampling, window: int) -> Any:
        numbers = (sampling.dry_multiplier, sampling.dry_base, sampling.dry_allowed_length, window)
        breakers = [text.encode(errors="ignore") for text in sampling.dry_sequence_breakers]
        key, sampler = self._dry
        if key != (numbers, breakers):
            if sampler:
                llama_cpp.llama_sampler_free(sampler)
            texts = (ctypes.c_char_p * len(breakers))(*breakers)
            sampler = llama_cpp.llama_sampler_init_dry(self._vocabulary.pointer, *numbers, texts, len(breakers))
            self._dry = ((numbers, breakers), sampler)
        return llama_cpp.llama_sampler_clone(sampler)

    def _window(self, last_n: int) -> int:
        """Returns how many tokens a penalty looks back on. To clients -1 means all, but to the engine it means none."""
        return self._context if last_n < 0 else min(last_n, self._context)


def _temperature(sampling: Sampling) -> Any:
    """Returns the dynamic temperature sampler, with its lower end kept above zero."""
    high = sampling.temperature + sampling.dynatemp_range
    low = max(sampling.temperature - sampling.dynatemp_range, GREEDY_BELOW)
    return llama_cpp.llama_sampler_init_temp_ext((high + low) / 2, (high - low) / 2, sampling.dynatemp_exponent)


def _after_accepting(sampler: Any, tokens: list[int]) -> Any:
    for token in tokens:
        llama_cpp.llama_sampler_accept(sampler, token)
    return sampler
