"""Text to tokens and back."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any

import llama_cpp

from llamaserve.core.errors import ContextOverflow, InvalidRequest
from llamaserve.core.jobs import Prompt, Verbatim
from llamaserve.core.pictures import Picture
from llamaserve.scheduler.tokens import MEDIA_ID, Tokens

_HIDDEN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_MARKER = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_SLICE, _SEAM = 32768, 512  # characters

AddPicture = Callable[[Tokens, Picture], None]


class Vocabulary:
    def __init__(self, model: Any) -> None:
        self.pointer: Any = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.pointer)
        self._pieces: dict[int, bytes] = {}
        self.surrounding = _surrounding(self.pointer)
        self._is_bpe = llama_cpp.llama_vocab_type(self.pointer) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        self._adds_space = b"".join(map(self.piece, self.encode("a"))) == b" a"

    def check(self, tokens: Iterable[int], param: str) -> None:
        """The engine aborts on an id that it lacks."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequest(f"Token id {token} in `{param}` is outside 0 to {self.size - 1}.", param)

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self.read_piece(token)
        return self._pieces[token]

    def read_piece(self, token: int, room: int = 64) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        length = llama_cpp.llama_token_to_piece(self.pointer, token, buffer, room, 0, True)
        return buffer.raw[:length] if length >= 0 else self.read_piece(token, -length)

    def is_control(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_get_attr(self.pointer, token) & _HIDDEN)

    def suppressed(self) -> list[int]:
        """Tokens that the file says must never be sampled."""
        count = ctypes.c_int32()
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(self.pointer, ctypes.byref(count))
        return [token for token in tokens[: count.value] if 0 <= token < self.size] if count.value else []

    def tokenize(self, prompt: Prompt, context: int | None = None) -> list[int]:
        """For a prompt of text alone."""
        return self.read(prompt, context).ids

    def read(self, prompt: Prompt, context: int | None = None, add_picture: AddPicture | None = None) -> Tokens:
        if context is not None:
            self._refuse_if_far_past(prompt, context)
        tokens, follows_text = Tokens(), False
        for part in prompt.parts:
            match part:
                case int():
                    self.check([part], "prompt")
                    tokens.ids.append(part)
                case Verbatim(text):
                    tokens.ids += self._verbatim(text, follows_text)
                case str():
                    tokens.ids += self.spell(part) if follows_text else self.encode(part)
                case Picture():
                    assert add_picture
                    add_picture(tokens, part)
            follows_text = isinstance(part, str | Verbatim) and bool(tokens) and not self._is_marker(tokens.ids[-1])
        opening, _, closing = self.surrounding
        if prompt.add_eos:
            tokens.ids += closing
        return tokens if not prompt.add_bos or tokens.ids[:1] == opening else tokens.after(opening)

    def spell(self, text: str, controls: bool = True) -> list[int]:
        """Tokens for text that continues other text, without the space that SentencePiece puts first."""
        if self._adds_space:
            lead, tokens = self.encode("\n"), self.encode("\n" + text, controls)
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        return self.encode(text, controls)

    def _verbatim(self, text: str, follows_text: bool, whole: bool = True) -> list[int]:
        tokens = self.spell(text, controls=False) if follows_text else self.encode(text, controls=False)
        # The engine always finds user-defined tokens, and may merge its way to a mistyped one.
        spells_marker = any(
            self._is_marker(token) or (whole and self.piece(token) == text.encode()) for token in tokens
        )
        if len(text) < 2 or not spells_marker:
            return tokens
        half = len(text) // 2
        return self._verbatim(text[:half], follows_text, False) + self._verbatim(text[half:], True, False)

    def _is_marker(self, token: int) -> bool:
        return token == MEDIA_ID or bool(llama_cpp.llama_vocab_get_attr(self.pointer, token) & _MARKER)

    def _refuse_if_far_past(self, prompt: Prompt, context: int) -> None:
        """Reads a huge prompt in slices, and stops with an estimate once it can't fit."""
        parts = (part.text if isinstance(part, Verbatim) else part for part in prompt.parts)
        texts = [part for part in parts if isinstance(part, str)]
        length = sum(map(len, texts))
        if length <= max(2 * _SLICE, 8 * context):
            return
        read = count = 0
        for text in _slices(texts):
            read += len(text)
            count += len(self.encode(text))
            if count > 2 * context:
                raise ContextOverflow(count * length // read, context)

    def encode(self, text: str, controls: bool = True) -> list[int]:
        """BPE's patterns recurse once a character, so a long text goes in slices that can't exhaust the stack."""
        tokens, start = [], 0
        while self._is_bpe and len(text) - start > _SLICE + _SEAM:
            end = start + _SLICE + self._seam(text[start + _SLICE : start + _SLICE + _SEAM], controls)
            tokens += self._run(text[start:end], controls)
            start = end
        return tokens + self._run(text[start:], controls)

    tokenize_text = encode

    def _seam(self, text: str, controls: bool) -> int:
        """A place in the middle of `text` where a cut changes no token: between words, or else between tokens."""
        ends = accumulate(map(self.piece, self._run(text, controls)))
        places = [len(head.decode(errors="ignore")) for head in ends]
        middle = [place for place in places if _SEAM // 4 < place < 3 * _SEAM // 4] or [_SEAM // 2]
        return next((place for place in middle if text[place] == " " and text[place - 1].isalpha()), middle[0])

    def _run(self, text: str, controls: bool) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            raise InvalidRequest("The text holds half of a UTF-16 surrogate pair. Send whole characters.") from None
        room = len(data) + 4
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(self.pointer, data, len(data), tokens, room, False, controls)
            if count >= 0:
                return tokens[:count]
            room = -count


def _surrounding(vocab: Any) -> tuple[list[int], list[int], list[int]]:
    """The tokens that go before a text, between the two of a pair, and at the end."""
    bos, eos, sep = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab), llama_cpp.llama_vocab_sep(vocab)

    def present(token: int, wanted: bool = True) -> list[int]:
        return [token] if wanted and 0 <= token < llama_cpp.llama_vocab_n_tokens(vocab) else []

    if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM:
        # Always [CLS] a [SEP] b [SEP], whatever the flags of an older file say.
        return present(bos), present(sep), present(sep)
    end = present(eos if eos >= 0 else sep, llama_cpp.llama_vocab_get_add_eos(vocab))
    between = end + present(sep, llama_cpp.llama_vocab_get_add_sep(vocab))
    return present(bos, llama_cpp.llama_vocab_get_add_bos(vocab)), between, end


def _slices(texts: list[str]) -> Iterator[str]:
    for text in texts:
        for start in range(0, len(text), _SLICE):
            yield text[start : start + _SLICE]
