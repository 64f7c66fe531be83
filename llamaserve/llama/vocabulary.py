"""Tokenizes and detokenizes with a model's vocabulary. It reads only what never changes, so any thread may call it."""

import ctypes
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import llama_cpp

from llamaserve.core.errors import ContextOverflow, InvalidRequest
from llamaserve.core.jobs import Prompt, Verbatim
from llamaserve.core.pictures import Picture
from llamaserve.scheduler.tokens import MEDIA_ID, Tokens

_HIDDEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_MARKER = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_SLICE = 32768  # characters that the engine tokenizes at once
_SEAM = 512  # characters after a slice, in which to look for a safe cut

AddPicture = Callable[[Tokens, Picture], None]


class Vocabulary:
    def __init__(self, model: Any) -> None:
        self.pointer: Any = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.pointer)
        self._pieces: dict[int, bytes] = {}
        self.surrounding = _surrounding_tokens(self.pointer)
        self._is_bpe = llama_cpp.llama_vocab_type(self.pointer) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        self._adds_space = b"".join(map(self.piece, self.tokenize_text("a"))) == b" a"

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        """Raises InvalidRequest for an id outside the vocabulary, on which the engine would abort."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequest(f"Token id {token} in `{param}` is outside 0 to {self.size - 1}.", param)

    def piece(self, token: int) -> bytes:
        """Detokenizes one token. A control token gives its name."""
        if token not in self._pieces:
            self._pieces[token] = self.uncached_piece(token)
        return self._pieces[token]

    def uncached_piece(self, token: int, capacity: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(capacity)
        length = llama_cpp.llama_token_to_piece(self.pointer, token, buffer, capacity, 0, True)
        return buffer.raw[:length] if length >= 0 else self.uncached_piece(token, -length)

    def is_control(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_get_attr(self.pointer, token) & _HIDDEN)

    def suppressed_tokens(self) -> list[int]:
        """Returns the tokens that the file says must never be sampled."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.pointer, ctypes.byref(count))
        return [token for token in tokens[: count.value] if 0 <= token < self.size] if count.value else []

    def tokenize(self, prompt: Prompt, context: int | None = None) -> list[int]:
        """Returns the ids of a prompt that has no pictures."""
        return self.tokenize_prompt(prompt, context).ids

    def tokenize_prompt(self, prompt: Prompt, context: int | None, add_picture: AddPicture | None = None) -> Tokens:
        """Tokenizes each part. Raises ContextOverflow early for a prompt that is far longer than `context`."""
        if context is not None:
            self._refuse_if_far_past(prompt, context)
        tokens, follows_text = Tokens(), False
        for part in prompt.parts:
            match part:
                case int():
                    self.check_ids([part], "prompt")
                    tokens.ids.append(part)
                case Verbatim(text):
                    tokens.ids += self._tokenize_verbatim(text, follows_text)
                case str():
                    tokens.ids += self.tokenize_continuation(part) if follows_text else self.tokenize_text(part)
                case Picture():
                    assert add_picture
                    add_picture(tokens, part)
            follows_text = isinstance(part, str | Verbatim) and bool(tokens) and not self._is_marker(tokens.ids[-1])
        opening, _, closing = self.surrounding
        if prompt.add_eos:
            tokens.ids += closing
        return tokens.prepended(opening) if prompt.add_bos and tokens.ids[:1] != opening else tokens

    def tokenize_continuation(self, text: str, controls: bool = True) -> list[int]:
        """Tokenizes text that continues other text, without the space that SentencePiece puts first."""
        if self._adds_space:
            lead, tokens = self.tokenize_text("\n"), self.tokenize_text("\n" + text, controls)
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        return self.tokenize_text(text, controls)

    def _tokenize_verbatim(self, text: str, follows_text: bool, whole: bool = True) -> list[int]:
        """Tokenizes text so that it holds no marker token, by splitting it in halves until none turns up."""
        tokenize = self.tokenize_continuation if follows_text else self.tokenize_text
        tokens = tokenize(text, controls=False)
        # The engine always finds user-defined tokens, and may merge its way to a mistyped one.
        has_marker = any(self._is_marker(token) or (whole and self.piece(token) == text.encode()) for token in tokens)
        if len(text) < 2 or not has_marker:
            return tokens
        half = len(text) // 2
        first = self._tokenize_verbatim(text[:half], follows_text, whole=False)
        return first + self._tokenize_verbatim(text[half:], follows_text=True, whole=False)

    def _is_marker(self, token: int) -> bool:
        return token == MEDIA_ID or bool(llama_cpp.llama_vocab_get_attr(self.pointer, token) & _MARKER)

    def _refuse_if_far_past(self, prompt: Prompt, context: int) -> None:
        """Tokenizes a huge prompt in slices, and raises with an estimate of its length once it can't fit."""
        parts = (part.text if isinstance(part, Verbatim) else part for part in prompt.parts)
        texts = [part for part in parts if isinstance(part, str)]
        length = sum(map(len, texts))
        if length <= max(2 * _SLICE, 8 * context):
            return
        n_characters = n_tokens = 0
        for part in (text[start : start + _SLICE] for text in texts for start in range(0, len(text), _SLICE)):
            n_characters += len(part)
            n_tokens += len(self.tokenize_text(part))
            if n_tokens > 2 * context:
                raise ContextOverflow(n_tokens * length // n_characters, context)

    def tokenize_text(self, text: str, controls: bool = True) -> list[int]:
        """Tokenizes text without BOS or EOS. With `controls`, the name of a control token becomes that token.

        BPE's patterns recurse once a character, so a long text goes in slices that can't exhaust the stack.
        """
        tokens, start = [], 0
        while self._is_bpe and len(text) - start > _SLICE + _SEAM:
            end = start + _SLICE + self._safe_cut(text[start + _SLICE : start + _SLICE + _SEAM], controls)
            tokens += self._llama_tokenize(text[start:end], controls)
            start = end
        return tokens + self._llama_tokenize(text[start:], controls)

    def _safe_cut(self, text: str, controls: bool) -> int:
        """Returns an offset near the middle where a cut changes no token: between words, or else between tokens."""
        ends = accumulate(map(self.piece, self._llama_tokenize(text, controls)))
        offsets = [len(head.decode(errors="ignore")) for head in ends]
        middle = [offset for offset in offsets if _SEAM // 4 < offset < 3 * _SEAM // 4] or [_SEAM // 2]
        return next((offset for offset in middle if text[offset] == " " and text[offset - 1].isalpha()), middle[0])

    def _llama_tokenize(self, text: str, controls: bool) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("The text holds half of a UTF-16 surrogate pair. Send whole characters.") from None
        capacity = len(data) + 4
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(self.pointer, data, len(data), tokens, capacity, False, controls)
            if count >= 0:
                return tokens[:count]
            capacity = -count


def _surrounding_tokens(vocab: Any) -> tuple[list[int], list[int], list[int]]:
    """Returns the special tokens that go before a text, between the two of a pair, and at the end."""
    bos, eos, sep = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab), llama_cpp.llama_vocab_sep(vocab)

    def present(token: int, wanted: bool = True) -> list[int]:
        return [token] if wanted and 0 <= token < llama_cpp.llama_vocab_n_tokens(vocab) else []

    if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
        # Always [CLS] a [SEP] b [SEP], whatever the flags of an older file say.
        return present(bos), present(sep), present(sep)
    end = present(eos if eos >= 0 else sep, llama_cpp.llama_vocab_get_add_eos(vocab))
    between = end + present(sep, llama_cpp.llama_vocab_get_add_sep(vocab))
    return present(bos, llama_cpp.llama_vocab_get_add_bos(vocab)), between, end
