"""Works out the special tokens that an embedding or rerank model expects around its text."""

from typing import NamedTuple

import llama_cpp

from llamaserve.core.errors import BadModelFile
from llamaserve.llama.loading.header import Header
from llamaserve.llama.vocabulary import Vocabulary


class Frame(NamedTuple):
    start: list[int]
    between: list[int]  # the two texts of a pair
    end: list[int]


def frame_of(vocabulary: Vocabulary, header: Header, *, pools_last: bool) -> Frame:
    """Returns the tokens that the GGUF asks for, and those that the model needs but early converters left out."""
    frame = Frame(*vocabulary.surrounding)
    if header.architecture == "bert" and header.get("tokenizer.ggml.model", str) == "t5":
        frame = _with_roberta_defaults(frame, vocabulary, header)
    if pools_last and not frame.end:
        frame = frame._replace(end=[_pooled_token(vocabulary, header)])
    return frame


def _with_roberta_defaults(frame: Frame, vocabulary: Vocabulary, header: Header) -> Frame:
    """XLM-RoBERTa reads `<s> a </s></s> b </s>`. Unless its file says so, the engine assumes T5's frame."""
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
        tokens = vocabulary.encode("<|endoftext|>")
        if len(tokens) == 1:
            return tokens[0]
    eos: int = llama_cpp.llama_vocab_eos(vocabulary.pointer)
    if not 0 <= eos < vocabulary.size:
        raise BadModelFile("This model pools at its end token, and its GGUF names none. Use another conversion of it.")
    return eos
