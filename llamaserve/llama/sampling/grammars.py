"""Compiles grammars for one model, with llguidance."""

import ctypes
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

import llama_cpp
import llguidance
import numpy as np

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Grammar, Job, ThinkingBlock
from llamaserve.llama import native
from llamaserve.llama.sampling.gbnf import to_lark
from llamaserve.llama.vocabulary import Vocabulary

NOT_TEXT = b"\xff"  # llguidance's mark for a token that no text matches

_KEPT = 8  # compiled grammars. An agent sends the same tools with every request.
_LIMITS = {"max_items_in_row": 50_000, "step_max_items": 20_000_000, "initial_lexer_fuel": 10_000_000}


@dataclass(frozen=True, eq=False)
class Alphabet:
    """A vocabulary as grammars see it. Unlike llguidance's own, it has the markers that the parser reads as text."""

    tokenizer: llguidance.LLTokenizer
    pieces: list[bytes]
    of_byte: dict[int, int]
    blanks: np.ndarray  # tokens of whitespace alone
    closers: np.ndarray  # tokens that begin by closing something

    def read(self, matcher: llguidance.LLMatcher, text: bytes) -> int:
        """Advances the matcher by as many bytes of the text as it takes."""
        return matcher.try_consume_tokens(self.spell(text))

    def spell(self, text: bytes) -> list[int]:
        """A token for each byte, up to one that the vocabulary lacks."""
        return [self.of_byte[byte] for byte in takewhile(self.of_byte.__contains__, text)]


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._alphabet = lru_cache(_KEPT)(self._new_alphabet)
        self._matcher = lru_cache(_KEPT)(_new_matcher)

    def alphabet(self, job: Job) -> Alphabet:
        closer = job.thinking.token if job.thinking and _is_whole(job.thinking, self._vocabulary) else None
        return self._alphabet(job.ending.tokens, job.visible_tokens, closer)

    def matcher(self, grammar: Grammar, job: Job) -> llguidance.LLMatcher:
        alphabet = self.alphabet(job)
        matcher = self._matcher(alphabet, self._source(grammar, None if grammar.triggers else job.thinking))
        if written := grammar.written.encode():
            # A beginning that the grammar can't read is only a lead-in, and the grammar starts after it.
            begun = matcher.deep_copy()
            return begun if alphabet.read(begun, written) == len(written) else matcher.deep_copy()
        return matcher.deep_copy()

    def empty_thought(self, job: Job) -> list[int]:
        """With the gap after it. Nothing, unless the reply may begin with or without reasoning."""
        thinking, spell = job.thinking, self.alphabet(job).spell
        if not thinking or thinking.starts_inside:
            return []
        closer = [thinking.token or 0] if _is_whole(thinking, self._vocabulary) else spell(thinking.closer.encode())
        return [*spell(thinking.opener.encode()), *closer, *spell(b" ")]

    def _source(self, grammar: Grammar, thinking: ThinkingBlock | None) -> str:
        """The whole reply first, then the parts that it refers to by name."""
        options = '%llguidance {"no_forcing": true}\n' if grammar.is_calls else ""
        answer = to_lark(grammar.gbnf, self._token_named) if grammar.gbnf else grammar.lark
        parts: list[dict[str, Any]] = [
            {"lark_grammar": options + self._reply(_literal(grammar.lead) if grammar.lead else "", thinking)},
            {"name": "whole_answer", "lark_grammar": answer},
            *({"name": name, "json_schema": schema} for name, schema in grammar.schemas.items()),
        ]
        return json.dumps({"grammars": parts})

    def _reply(self, lead: str, thinking: ThinkingBlock | None) -> str:
        if not thinking:
            return f"start: {lead} @whole_answer"
        block = "thought GAP?" if thinking.starts_inside else f"({_literal(thinking.opener)} thought GAP?)?"
        if _is_whole(thinking, self._vocabulary):
            thought = f"thought: /(?s:.*)/ <[{thinking.token}]>"
        else:
            thought = f"thought[lazy]: /(?s:.*)/ {_literal(thinking.closer)}"
        return f"start: {block} {lead} @whole_answer\n{thought}\nGAP: /\\n{{1,4}}| /"

    def _token_named(self, name: str) -> int | None:
        by_id = re.fullmatch(r"<\[([0-9]{1,9})\]>", name)
        tokens = [int(by_id[1])] if by_id else self._vocabulary.spell(name)
        return tokens[0] if len(tokens) == 1 and tokens[0] < self._vocabulary.size else None

    def _new_alphabet(self, ending: frozenset[int], visible: frozenset[int], closer: int | None) -> Alphabet:
        vocabulary = self._vocabulary

        def spelling(token: int) -> bytes:
            is_text = token not in ending and token != closer and (token in visible or not vocabulary.is_control(token))
            return vocabulary.read_piece(token) if is_text else NOT_TEXT + vocabulary.read_piece(token)

        pieces = [spelling(token) for token in range(vocabulary.size)]
        tokenizer = llguidance.LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces,
            vocab_ptr=vocabulary.pointer,
            tokenize_fptr=ctypes.cast(native.library.llama_tokenize, ctypes.c_void_p).value,
            eos_token=sorted(ending) or [max(0, llama_cpp.llama_vocab_eos(vocabulary.pointer))],
            slices=None,
        )
        return Alphabet(
            tokenizer,
            pieces,
            {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1 and piece != NOT_TEXT},
            np.flatnonzero([piece.isspace() for piece in pieces]),
            np.flatnonzero([piece.startswith((b'"', b"}", b"]", b")", b"</")) for piece in pieces]),
        )


def refusal(what: str, matcher: llguidance.LLMatcher) -> InvalidRequest:
    return InvalidRequest(f"{what}: {matcher.get_error().strip()[:500]}")


def _new_matcher(alphabet: Alphabet, source: str) -> llguidance.LLMatcher:
    limits = llguidance.LLParserLimits(verbose_errors=False, **_LIMITS)  # type: ignore[arg-type]
    matcher = llguidance.LLMatcher(alphabet.tokenizer, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise refusal("The schema or grammar can't be compiled", matcher)
    return matcher


def _is_whole(thinking: ThinkingBlock, vocabulary: Vocabulary) -> bool:
    """Whether the closer is one token."""
    return thinking.token is not None and vocabulary.piece(thinking.token) == thinking.closer.encode()


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
