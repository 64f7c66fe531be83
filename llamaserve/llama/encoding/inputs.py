"""Turns what is to be embedded or reranked into tokens that the engine can safely be given."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp

from llamaserve.core.errors import InputTooLong, InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Prompt
from llamaserve.core.requests import EmbedRequest, RerankRequest
from llamaserve.llama.vocabulary import Vocabulary

_QUERY, _DOCUMENT = "{query}", "{document}"
_CHARACTERS_A_TOKEN = 16  # a first guess, far above the usual four
_MOST_NAMED = 10


@dataclass(frozen=True, slots=True)
class Input:
    tokens: Sequence[int]
    truncated: bool = False
    document_start: int = 0  # in a pair: where the second segment begins


class InputReader:
    def __init__(self, model: llama_cpp.llama_model_p, limit: int) -> None:
        self._limit = limit
        self._vocabulary = Vocabulary(model)
        self._start, self._between, self._end = self._vocabulary.surrounding
        template = llama_cpp.llama_model_chat_template(model, b"rerank") or b""
        self._template = re.split(r"(\{query\}|\{document\})", template.decode(errors="replace")) if template else []

    def texts(self, request: EmbedRequest) -> list[Input]:
        return [
            self._text(item, f"input[{index}]", bool(request.truncate)) for index, item in enumerate(request.inputs)
        ]

    def pairs(self, request: RerankRequest) -> list[Input]:
        query = self._read(request.query)
        frame = len(self._pair([], []).tokens)
        return [self._fit_pair(request, index, query, frame) for index in range(len(request.documents))]

    def _text(self, item: str | Sequence[int], name: str, truncate: bool) -> Input:
        tokens = [*self._start, *self._read(item), *self._end] if isinstance(item, str) else self._ids(item, name)
        if not tokens:
            raise InvalidRequest(f"{name} is empty, and this model needs at least one token.", "input")
        if len(tokens) <= self._limit:
            return Input(tokens)
        if not truncate:
            raise self._too_long(name, len(tokens), "input")
        end = self._end if tokens[-1:] == self._end else []  # some models pool at the last token
        return Input([*tokens[: self._limit - len(end)], *end], truncated=True)

    def _ids(self, ids: Sequence[int], name: str) -> list[int]:
        size = self._vocabulary.size
        if (bad := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise InvalidRequest(
                f"{name} has the token id {bad}, but this model's ids run from 0 to {size - 1}. "
                "Send text, or ids from this model's own tokenizer.",
                "input",
            )
        return list(ids)

    def _fit_pair(self, request: RerankRequest, index: int, query: list[int], frame: int) -> Input:
        document = self._read(request.documents[index])
        whole = self._pair(query, document)
        if self._template and len(whole.tokens) <= 2 * self._limit:
            whole = self._in_one_piece(request.query, request.documents[index], whole)
        if not whole.tokens:
            raise InvalidRequest(f"The query and documents[{index}] are both empty.", "documents")
        if len(whole.tokens) <= self._limit:
            return whole
        if request.truncate:
            # The longer of the two is cut first, as Transformers does.
            room = max(self._limit - frame, 0)
            query = query[: max(room - len(document), room // 2)]
            cut = self._pair(query, document[: room - len(query)])
            if room and len(cut.tokens) <= self._limit:
                return Input(cut.tokens, True, cut.document_start)
        raise self._too_long(f"documents[{index}] with the query", len(whole.tokens), "documents")

    def _pair(self, query: list[int], document: list[int]) -> Input:
        if not self._template:
            first = [*self._start, *query, *self._between]
            return Input([*first, *document, *self._end], document_start=len(first))
        fields = {_QUERY: query, _DOCUMENT: document}
        parts = tuple(part for text in self._template for part in fields.get(text, [text]))
        return Input(self._vocabulary.tokenize(Prompt(parts, add_bos=False)))

    def _in_one_piece(self, query: str, document: str, piecewise: Input) -> Input:
        """The filled template as the model saw it in training, unless that would turn some text into a marker."""
        fields = {_QUERY: query, _DOCUMENT: document}
        filled = "".join(fields.get(text, text) for text in self._template)
        tokens = self._vocabulary.tokenize(Prompt((filled,), add_bos=False))
        is_control = self._vocabulary.is_control
        return Input(tokens) if sum(map(is_control, tokens)) == sum(map(is_control, piecewise.tokens)) else piecewise

    def _read(self, text: str) -> list[int]:
        """The text's tokens. Reading stops early once they are more than twice the limit."""
        characters = self._limit * _CHARACTERS_A_TOKEN
        while True:
            tokens = self._vocabulary.encode(text[:characters], controls=False)
            if characters >= len(text) or len(tokens) > 2 * self._limit:
                return tokens[: 2 * self._limit + 1]
            characters *= 4

    def _too_long(self, name: str, tokens: int, param: str) -> InputTooLong:
        count = f"more than {2 * self._limit}" if tokens > 2 * self._limit else tokens
        return InputTooLong(
            f"This model's maximum context length is {self._limit} tokens, and {name} has {count}. "
            'Split it, or set "truncate": true.',
            param,
        )


def truncation_notices(inputs: Sequence[Input], field: str, limit: int) -> tuple[Notice, ...]:
    cut = [f"{field}[{index}]" for index, item in enumerate(inputs) if item.truncated]
    more = f" and {len(cut) - _MOST_NAMED} more" if len(cut) > _MOST_NAMED else ""
    message = f"Cut to the model's limit of {limit} tokens: {', '.join(cut[:_MOST_NAMED])}{more}."
    return (Notice("input_truncated", message),) if cut else ()
