"""Works out the special tokens around an embedding or rerank model's text, and checks a client's ids against them."""

from typing import NamedTuple

import llama_cpp

from llamaserve.core.errors import BadModelFile, InvalidRequest
from llamaserve.llama.loading.header import Header
from llamaserve.llama.vocabulary import Vocabulary

_FIX = (
    "Send text, or ids from this model's own tokenizer. LangChain's OpenAIEmbeddings sends OpenAI's ids unless it is "
    "given check_embedding_ctx_length=False."
)


class Frame(NamedTuple):
    """The special tokens that go before, between and after the texts of one input."""

    start: list[int]
    between: list[int]  # the two texts of a pair
    end: list[int]


def read_frame(vocabulary: Vocabulary, header: Header, *, pools_last: bool) -> Frame:
    """Returns the tokens that the GGUF asks for, and those that the model needs but early converters left out."""
    frame = Frame(*vocabulary.surrounding)
    if header.architecture == "bert" and header.get("tokenizer.ggml.model", str) == "t5":
        frame = _add_roberta_tokens(frame, vocabulary, header)
    if pools_last and not frame.end:
        frame = frame._replace(end=[_pooled_token(vocabulary, header)])
    return frame


def _add_roberta_tokens(frame: Frame, vocabulary: Vocabulary, header: Header) -> Frame:
    """Completes XLM-RoBERTa's `<s> a </s></s> b </s>`. Unless its file says so, the engine assumes T5's frame."""
    bos = llama_cpp.llama_vocab_bos(vocabulary.pointer)
    if "tokenizer.ggml.add_bos_token" not in header.metadata and 0 <= bos < vocabulary.size:
        frame = frame._replace(start=[bos])
    if "tokenizer.ggml.add_sep_token" not in header.metadata:
        frame = frame._replace(between=frame.end * 2)
    return frame


def _pooled_token(vocabulary: Vocabulary, header: Header) -> int:
    """Returns the end token, whose state is the vector of a model that pools at the last token."""
    if header.architecture == "qwen3":
        # Qwen3-Embedding was trained with this one, but its early files name the chat model's <|im_end|> as EOS.
        tokens = vocabulary.tokenize_text("<|endoftext|>")
        if len(tokens) == 1:
            return tokens[0]
    eos: int = llama_cpp.llama_vocab_eos(vocabulary.pointer)
    if not 0 <= eos < vocabulary.size:
        raise BadModelFile("This model pools at its end token, and its GGUF names none. Use another conversion of it.")
    return eos


def strip_frame(ids: list[int], name: str, vocabulary: Vocabulary, frame: Frame) -> list[int]:
    """Returns the ids between the model's start and end tokens. `name` is as in `input[0]`.

    Ids that are not this model's own are refused, since another tokenizer's would give a meaningless vector.
    """
    if not ids:
        raise InvalidRequest(f"{name} is empty, and this model needs at least one token.", "input")
    for token in ids:
        if not 0 <= token < vocabulary.size:
            raise _refusal(f"{name} has the token id {token}, but this model's ids run from 0 to {vocabulary.size - 1}")
    body = ids[len(frame.start) : len(ids) - len(frame.end)]
    if ids != [*frame.start, *body, *frame.end]:
        rules = [
            f"{verb} with the id {part[0]}" for verb, part in (("starts", frame.start), ("ends", frame.end)) if part
        ]
        raise _refusal(f"{name} is not framed as this model's input is, which {' and '.join(rules)}")
    if not frame.end and not _is_own_tokenization(body, vocabulary):
        raise _refusal(f"{name} has ids that this model's tokenizer would not give for their text")
    return body


def _is_own_tokenization(ids: list[int], vocabulary: Vocabulary) -> bool:
    """Returns whether the ids' text tokenizes to them again: the only sign there is where no end token marks them."""
    text = b"".join(map(vocabulary.piece, ids)).decode(errors="replace")
    # SentencePiece puts a space before a text.
    return vocabulary.tokenize_text(text) == ids or vocabulary.tokenize_text(text.removeprefix(" ")) == ids


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"{cause}. {_FIX}", "input")
