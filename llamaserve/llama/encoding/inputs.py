"""Turns what is to be embedded or reranked into windows of tokens that the engine can safely be given.

An input that is too long is split into several windows, or else cut or refused, as the request's `truncate` says.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import llama_cpp

from llamaserve.core.errors import InputTooLong, InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Prompt
from llamaserve.core.requests import EmbedRequest, RerankRequest
from llamaserve.llama.encoding.frame import read_frame, strip_frame
from llamaserve.llama.loading.header import Header
from llamaserve.llama.vocabulary import Vocabulary

_QUERY, _DOCUMENT = "{query}", "{document}"
_CHARACTERS_A_TOKEN = 16  # a first guess, far above the usual four
_MOST_NAMED = 10
_MOST_SPLIT_TOKENS = 2**22  # in the split inputs of one request, which are all in memory at once


@dataclass(frozen=True, slots=True)
class Window:
    """One sequence for the engine: a whole input, or a part of one."""

    tokens: Sequence[int]
    index: int = 0  # of its input in the request
    weight: int = 1  # in its input's mean
    truncated: bool = False
    is_part: bool = False
    document_start: int = 0  # in a pair: where the second segment begins


class InputReader:
    """Tokenizes the inputs of a request into windows of at most `limit` tokens."""

    def __init__(self, model: llama_cpp.llama_model_p, header: Header, limit: int, *, pools_last: bool) -> None:
        self._limit = limit
        self._vocabulary = Vocabulary(model)
        self._frame = read_frame(self._vocabulary, header, pools_last=pools_last)
        template = llama_cpp.llama_model_chat_template(model, b"rerank") or b""
        self._template = re.split(r"(\{query\}|\{document\})", template.decode(errors="replace")) if template else []

    def texts(self, request: EmbedRequest) -> list[Window]:
        return _number_windows((self._text_windows(request, index) for index in range(len(request.inputs))), "input")

    def pairs(self, request: RerankRequest) -> list[Window]:
        query = self._tokenize(request.query, 2 * self._limit)
        windows = (self._pair_windows(request, index, query) for index in range(len(request.documents)))
        return _number_windows(windows, "documents")

    def _text_windows(self, request: EmbedRequest, index: int) -> Iterator[Window]:
        item, name = request.inputs[index], f"input[{index}]"
        if isinstance(item, str):
            prefix, body = self._tokenize_after(request.prefix, item, self._most_tokens(request.truncate))
        else:
            prefix, body = [], strip_frame(list(item), name, self._vocabulary, self._frame)
        start, end = [*self._frame.start, *prefix], self._frame.end
        capacity = self._limit - len(start) - len(end)
        if not (start or body or end):
            raise InvalidRequest(f"{name} is empty, and this model needs at least one token.", "input")
        if len(body) <= capacity:
            yield Window([*start, *body, *end])
        elif capacity < 1:
            raise InputTooLong(
                f"This model's maximum context length is {self._limit} tokens, and its prefix and special tokens "
                "leave no room for text. Raise `context` or shorten `prefixes` in the catalog.",
                "input",
            )
        elif request.truncate is False:
            raise self._too_long(name, len(start) + len(body) + len(end), "input")
        elif request.truncate:
            yield Window([*start, *body[:capacity], *end], truncated=True)
        else:
            for offset in range(0, len(body), capacity):
                part = body[offset : offset + capacity]
                yield Window([*start, *part, *end], weight=len(part), is_part=True)

    def _pair_windows(self, request: RerankRequest, index: int, query: list[int]) -> Iterator[Window]:
        document = self._tokenize(request.documents[index], self._most_tokens(request.truncate))
        whole = self._pair(query, document)
        if self._template and len(whole.tokens) <= 2 * self._limit:
            whole = self._tokenize_whole_template(request.query, request.documents[index], whole)
        if not whole.tokens:
            raise InvalidRequest(f"The query and documents[{index}] are both empty.", "documents")
        if len(whole.tokens) <= self._limit:
            yield whole
            return
        too_long = self._too_long(f"documents[{index}] with the query", len(whole.tokens), "documents")
        if request.truncate is False:
            raise too_long
        for window in [self._cut_pair(query, document)] if request.truncate else self._split_pair(query, document):
            if len(window.tokens) > self._limit:
                raise too_long
            yield window

    def _cut_pair(self, query: list[int], document: list[int]) -> Window:
        """Cuts the longer of the two first, as Transformers does."""
        capacity = max(self._limit - len(self._pair([], []).tokens), 1)
        query = query[: max(capacity - len(document), capacity // 2)]
        return replace(self._pair(query, document[: capacity - len(query)]), truncated=True)

    def _split_pair(self, query: list[int], document: list[int]) -> Iterator[Window]:
        """Pairs the whole query with each part of the document. Parts overlap, so that a passage is whole in one."""
        capacity = self._limit - len(self._pair(query, []).tokens)
        if capacity < max(self._limit // 8, 1):
            raise InputTooLong(
                f"This model's maximum context length is {self._limit} tokens, and the query leaves too little of it "
                'for a document. Shorten the query, or set "truncate": true.',
                "query",
            )
        overlap = capacity // 4
        for offset in range(0, max(len(document) - overlap, 1), capacity - overlap):
            yield replace(self._pair(query, document[offset : offset + capacity]), is_part=True)

    def _pair(self, query: list[int], document: list[int]) -> Window:
        """Returns the window of a query and a document, in the model's rerank template or else between its tokens."""
        if not self._template:
            first = [*self._frame.start, *query, *self._frame.between]
            return Window([*first, *document, *self._frame.end], document_start=len(first))
        fields = {_QUERY: query, _DOCUMENT: document}
        tokens: list[int] = []
        for text in self._template:
            tokens += fields[text] if text in fields else self._vocabulary.tokenize_text(text)
        return Window(tokens)

    def _tokenize_whole_template(self, query: str, document: str, piecewise: Window) -> Window:
        """Tokenizes the filled template as one text, as in training, unless that makes a marker of a user's text."""
        fields = {_QUERY: query, _DOCUMENT: document}
        filled = "".join(fields.get(text, text) for text in self._template)
        tokens = self._vocabulary.tokenize(Prompt((filled,), add_bos=False))
        is_control = self._vocabulary.is_control
        return Window(tokens) if sum(map(is_control, tokens)) == sum(map(is_control, piecewise.tokens)) else piecewise

    def _most_tokens(self, truncate: bool | None) -> int:
        """Returns how much of a text is worth tokenizing. One that is cut or refused needs only its start."""
        return _MOST_SPLIT_TOKENS if truncate is None else 2 * self._limit

    def _tokenize_after(self, prefix: str, text: str, most: int) -> tuple[list[int], list[int]]:
        """Returns the prefix's tokens and the text's. They are tokenized as one, since a token may span the two."""
        tokens = self._tokenize(prefix + text, most)
        shared = 0
        for alone, joined in zip(self._tokenize(prefix, most), tokens, strict=False):
            if alone != joined:
                break
            shared += 1
        return tokens[:shared], tokens[shared:]

    def _tokenize(self, text: str, most: int) -> list[int]:
        """Returns the text's tokens, or only the first `most` + 1 of them."""
        characters = self._limit * _CHARACTERS_A_TOKEN
        while True:
            tokens = self._vocabulary.tokenize_text(text[:characters], controls=False)
            if characters >= len(text) or len(tokens) > most:
                return tokens[: most + 1]
            characters *= 4

    def _too_long(self, name: str, tokens: int, param: str) -> InputTooLong:
        count = f"more than {2 * self._limit}" if tokens > 2 * self._limit else tokens
        return InputTooLong(
            f"This model's maximum context length is {self._limit} tokens, and {name} has {count}. "
            "Split it, or leave `truncate` out of the request and the catalog to have it read whole, in windows.",
            param,
        )


def _number_windows(inputs: Iterable[Iterable[Window]], field: str) -> list[Window]:
    """Returns the windows of all inputs, each with its input's index."""
    windows, split_tokens = [], 0
    for index, its_windows in enumerate(inputs):
        for window in its_windows:
            windows.append(replace(window, index=index))
            if window.is_part:
                split_tokens += len(window.tokens)
            if split_tokens > _MOST_SPLIT_TOKENS:
                raise InputTooLong(
                    f"At {field}[{index}], the request's long inputs pass the limit of {_MOST_SPLIT_TOKENS} tokens. "
                    "Send fewer or shorter ones.",
                    field,
                )
    return windows


def length_notices(windows: Sequence[Window], field: str, limit: int, combined_by: str) -> tuple[Notice, ...]:
    """Names the inputs that were cut or split. `combined_by` says what a split input's result is."""
    cut = _list_inputs(field, [window.index for window in windows if window.truncated])
    split = _list_inputs(field, sorted({window.index for window in windows if window.is_part}))
    if cut:
        return (Notice("input_truncated", f"Cut to the model's limit of {limit} tokens: {cut}."),)
    if split:
        message = f"Longer than the model's limit of {limit} tokens, so read in windows, for {combined_by}: {split}."
        return (Notice("input_split", message),)
    return ()


def _list_inputs(field: str, indices: Sequence[int]) -> str:
    names = ", ".join(f"{field}[{index}]" for index in indices[:_MOST_NAMED])
    return f"{names} and {len(indices) - _MOST_NAMED} more" if len(indices) > _MOST_NAMED else names
