"""Holds a reply to its grammar, with llguidance."""

import ctypes
import json
from collections import deque
from typing import Any

import llama_cpp
import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Grammar, Job, Thinking
from llamaserve.llama import native
from llamaserve.llama.vocabulary import Vocabulary

# With no free whitespace, keys and punctuation are forced and cost no steps, and a reply can't pad itself for ever.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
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
        if not self._matcher.consume_token(token):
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
        source = json.dumps({"grammars": _grammars(job.grammar, job.thinking)})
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


def _grammars(grammar: Grammar, thinking: Thinking | None) -> list[dict[str, Any]]:
    """The whole reply first, then the parts that it refers to by name."""
    options = '%llguidance {"no_forcing": true}\n' if grammar.any_split else ""
    lead = _literal(grammar.lead) if grammar.lead else ""
    reply = f"start: {lead} @whole_answer"
    if thinking:
        block = "thought GAP?" if thinking.starts_inside else f"({_literal(thinking.opener)} thought GAP?)?"
        reply = f"""start: {block} {lead} @whole_answer
thought[lazy]: /(?s:.*)/ {_literal(thinking.closer)}
GAP: /[ \\t\\r\\n]{{1,4}}/"""
    return [
        {"lark_grammar": options + reply},
        {"name": "whole_answer", "lark_grammar": _from_gbnf(grammar.gbnf) if grammar.gbnf else grammar.lark},
        *(
            {"name": name, "json_schema": {**schema, "x-guidance": _JSON_STYLE}}
            for name, schema in grammar.schemas.items()
        ),
    ]


def _from_gbnf(gbnf: str) -> str:
    try:
        return gbnf_to_lark(gbnf)
    except Exception as error:  # the converter raises plain exceptions of many types
        raise InvalidRequest(f"The grammar is not valid GBNF: {error}", "grammar") from None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refusal(what: str, matcher: llguidance.LLMatcher) -> InvalidRequest:
    return InvalidRequest(f"{what}: {matcher.get_error().strip()[:500]}")
