"""Checks that token ids from a client are this model's own. Another tokenizer's would give a meaningless vector."""

from llamaserve.core.errors import InvalidRequest
from llamaserve.llama.encoding.frame import Frame
from llamaserve.llama.vocabulary import Vocabulary

_FIX = (
    "Send text, or ids from this model's own tokenizer. LangChain's OpenAIEmbeddings sends OpenAI's ids unless it is "
    "given check_embedding_ctx_length=False."
)


def unframed(ids: list[int], name: str, vocabulary: Vocabulary, frame: Frame) -> list[int]:
    """Returns the ids between the model's start and end tokens, or refuses them. `name` is as in `input[0]`."""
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
    return vocabulary.encode(text) == ids or vocabulary.encode(text.removeprefix(" ")) == ids


def _refusal(cause: str) -> InvalidRequest:
    return InvalidRequest(f"{cause}. {_FIX}", "input")
