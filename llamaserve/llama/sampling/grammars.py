"""Compiles a job's grammar into a `Mask`, with llguidance."""

import ctypes
import json
import re
from functools import lru_cache
from typing import Any

import llama_cpp
import llguidance
import numpy as np

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Grammar, Job, ThinkingBlock
from llamaserve.llama import native
from llamaserve.llama.sampling.call_mask import CallMask
from llamaserve.llama.sampling.gbnf import to_lark
from llamaserve.llama.sampling.masks import NOT_TEXT, Branch, GrammarMask, GrammarTokenizer, Mask, matcher_error
from llamaserve.llama.vocabulary import Vocabulary

_CACHE_SIZE = 8  # compiled grammars. An agent sends the same tools with every request.
_LIMITS = {"max_items_in_row": 50_000, "step_max_items": 20_000_000, "initial_lexer_fuel": 10_000_000}


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cached_tokenizer = lru_cache(_CACHE_SIZE)(self._build_tokenizer)
        self._cached_matcher = lru_cache(_CACHE_SIZE)(_compile)

    def mask(self, grammar: Grammar, job: Job) -> Mask:
        """Returns a new mask for one reply, or raises InvalidRequest for a grammar that can't be compiled."""
        thinking = job.thinking
        tokenizer = self._cached_tokenizer(job.ending.tokens, job.visible_tokens, self._whole_closer_token(thinking))
        if not grammar.triggers:
            grammars = [grammar, grammar.answer] if grammar.answer else [grammar]
            branches = [Branch(self._matcher(each, tokenizer, thinking), each.is_calls) for each in grammars]
            return GrammarMask(branches, tokenizer, grammar.prefers_answer, self._empty_reasoning(tokenizer, thinking))
        try:
            matcher = self._matcher(grammar, tokenizer, None)
        except InvalidRequest as error:  # too large as a whole, though each schema compiles
            mask = Mask()
            message = f"Calls were checked only after they were written. Send fewer or simpler tools. {error.message}"
            mask.notices = (Notice("tools_not_enforced", message),)
            return mask
        return CallMask(matcher, tokenizer, grammar.triggers, thinking.token if thinking else None)

    def _matcher(
        self, grammar: Grammar, tokenizer: GrammarTokenizer, thinking: ThinkingBlock | None
    ) -> llguidance.LLMatcher:
        """Returns a new matcher, which stands after what the prompt already holds of the answer."""
        compiled = self._cached_matcher(tokenizer, self._source(grammar, thinking))
        matcher, written = compiled.deep_copy(), grammar.written.encode()
        if written and tokenizer.consume(matcher, written) < len(written):
            return compiled.deep_copy()  # a beginning that does not fit is only a lead-in to the grammar
        return matcher

    def _source(self, grammar: Grammar, thinking: ThinkingBlock | None) -> str:
        """Returns llguidance's JSON for a list of grammars: the whole reply, then the parts that it names."""
        options = '%llguidance {"no_forcing": true}\n' if grammar.is_calls else ""
        answer = to_lark(grammar.gbnf, self._token_named) if grammar.gbnf else grammar.lark
        parts: list[dict[str, Any]] = [
            {"lark_grammar": options + self._reply_lark(_literal(grammar.lead) if grammar.lead else "", thinking)},
            {"name": "whole_answer", "lark_grammar": answer},
            *({"name": name, "json_schema": schema} for name, schema in grammar.schemas.items()),
        ]
        return json.dumps({"grammars": parts})

    def _reply_lark(self, lead: str, thinking: ThinkingBlock | None) -> str:
        """Returns the rules for a whole reply: free reasoning, if there is any, then the lead and the answer."""
        if not thinking:
            return f"start: {lead} @whole_answer"
        block = "thought GAP?" if thinking.starts_inside else f"({_literal(thinking.opener)} thought GAP?)?"
        if self._whole_closer_token(thinking) is None:
            thought = f"thought[lazy]: /(?s:.*)/ {_literal(thinking.closer)}"
        else:
            thought = f"thought: /(?s:.*)/ <[{thinking.token}]>"
        return f"start: {block} {lead} @whole_answer\n{thought}\nGAP: /\\n{{1,4}}| /"

    def _empty_reasoning(self, tokenizer: GrammarTokenizer, thinking: ThinkingBlock | None) -> list[int]:
        """Returns the tokens of an empty block and its gap, if the reply may begin with or without reasoning."""
        if not thinking or thinking.starts_inside:
            return []
        tokenize, token = tokenizer.tokenize_bytes, self._whole_closer_token(thinking)
        closer = tokenize(thinking.closer.encode()) if token is None else [token]
        return [*tokenize(thinking.opener.encode()), *closer, *tokenize(b" ")]

    def _whole_closer_token(self, thinking: ThinkingBlock | None) -> int | None:
        """Returns the token that closes the reasoning, if the closer is exactly one token."""
        if not thinking or thinking.token is None:
            return None
        return thinking.token if self._vocabulary.piece(thinking.token) == thinking.closer.encode() else None

    def _token_named(self, name: str) -> int | None:
        """Returns the token that GBNF names as `<text>` or `<[id]>`, if the model has it."""
        by_id = re.fullmatch(r"<\[([0-9]{1,9})\]>", name)
        tokens = [int(by_id[1])] if by_id else self._vocabulary.tokenize_continuation(name)
        return tokens[0] if len(tokens) == 1 and tokens[0] < self._vocabulary.size else None

    def _build_tokenizer(self, ending: frozenset[int], visible: frozenset[int], closer: int | None) -> GrammarTokenizer:
        vocabulary = self._vocabulary

        def grammar_piece(token: int) -> bytes:
            is_text = token not in ending and token != closer and (token in visible or not vocabulary.is_control(token))
            return vocabulary.uncached_piece(token) if is_text else NOT_TEXT + vocabulary.uncached_piece(token)

        pieces = [grammar_piece(token) for token in range(vocabulary.size)]
        tokenizer = llguidance.LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces,
            vocab_ptr=vocabulary.pointer,
            tokenize_fptr=ctypes.cast(native.library.llama_tokenize, ctypes.c_void_p).value,
            eos_token=sorted(ending) or [max(0, llama_cpp.llama_vocab_eos(vocabulary.pointer))],
            slices=None,
        )
        return GrammarTokenizer(
            tokenizer,
            pieces,
            {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1 and piece != NOT_TEXT},
            np.flatnonzero([piece.isspace() for piece in pieces]),
            np.flatnonzero([piece.startswith((b'"', b"}", b"]", b")", b"</")) for piece in pieces]),
        )


def _compile(tokenizer: GrammarTokenizer, source: str) -> llguidance.LLMatcher:
    limits = llguidance.LLParserLimits(verbose_errors=False, **_LIMITS)  # type: ignore[arg-type]
    matcher = llguidance.LLMatcher(tokenizer.llguidance, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise matcher_error("The schema or grammar can't be compiled", matcher)
    return matcher


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
