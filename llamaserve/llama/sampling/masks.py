"""Holds a reply to its grammar, with llguidance."""

import ctypes
from collections import deque

import llama_cpp
import llguidance
import numpy as np

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Job
from llamaserve.llama import native
from llamaserve.llama.sampling.grammars import grammar_source
from llamaserve.llama.vocabulary import Vocabulary

_NOT_TEXT = b"\xff"  # llguidance's mark for a token that no text matches


class Mask:
    def __init__(self, matcher: llguidance.LLMatcher, any_split: bool) -> None:
        self._matcher = matcher
        self._any_split = any_split
        self._forced: deque[int] = deque()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def forced(self) -> int | None:
        if not self._forced:
            self._forced.extend(self._matcher.compute_ff_tokens())
        return self._forced[0] if self._forced else None

    def forced_text(self) -> str:
        # Merely asking makes llguidance force its own split.
        return "" if self._any_split else self._matcher.compute_ff_bytes().decode(errors="ignore")

    def allows(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def apply(self, logits: np.ndarray) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(logits))
        logits[allowed == 0] = -np.inf

    def accept(self, token: int) -> None:
        if self._forced and self._forced.popleft() != token:
            self._forced.clear()
        # A matcher that has failed allows the end token, which would pass for a finished reply.
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            raise _refusal("The reply could not be held to the schema or grammar", self._matcher)


class Masks:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizers: dict[tuple[frozenset[int], frozenset[int]], llguidance.LLTokenizer] = {}

    def compile(self, job: Job) -> Mask:
        assert job.grammar
        key = (job.ending.tokens, job.visible_tokens)  # a model has only a few of these
        if key not in self._tokenizers:
            self._tokenizers[key] = self._new_tokenizer(*key)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        source = grammar_source(job.grammar, job.thinking)
        matcher = llguidance.LLMatcher(self._tokenizers[key], source, log_level=0, limits=limits)
        if matcher.is_error():
            raise _refusal("The schema or grammar can't be compiled", matcher)
        return Mask(matcher, job.grammar.any_split)

    def _new_tokenizer(self, ending: frozenset[int], visible: frozenset[int]) -> llguidance.LLTokenizer:
        """Unlike llguidance's own helper, lets a grammar match the markers that the parser reads as text."""
        vocabulary = self._vocabulary

        def spelling(token: int) -> bytes:
            is_text = token not in ending and (token in visible or not vocabulary.is_control(token))
            return vocabulary.read_piece(token) if is_text else _NOT_TEXT + vocabulary.read_piece(token)

        tokenizer: llguidance.LLTokenizer = llguidance.LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=[spelling(token) for token in range(vocabulary.size)],
            vocab_ptr=vocabulary.pointer,
            tokenize_fptr=ctypes.cast(native.library.llama_tokenize, ctypes.c_void_p).value,
            eos_token=sorted(ending) or [max(0, llama_cpp.llama_vocab_eos(vocabulary.pointer))],
            slices=None,
        )
        return tokenizer


def _refusal(what: str, matcher: llguidance.LLMatcher) -> InvalidRequest:
    return InvalidRequest(f"{what}: {matcher.get_error().strip()[:500]}")
