"""What a model's name says of its kind, for when its metadata says nothing or is not yet read."""

import re

from llamaserve.core.model.info import ModelKind

# Not "Embedded", as in a chat model for small devices, nor "tied-embeddings".
_EMBEDDER = re.compile(r"(?<![a-z])(?<!tied.)embed(dings?|der)?(?![a-z])", re.IGNORECASE)
_EMBEDDER_FAMILY = re.compile(
    r"sentence-transformers/|embeddinggemma|(?<![a-z0-9])(bge|e5|gte|minilm|mpnet|labse)(?![a-z0-9])", re.IGNORECASE
)
_RERANKER = re.compile(r"rerank|cross-encoder", re.IGNORECASE)


def says_embedding(name: str) -> bool:
    return bool(_EMBEDDER.search(name))


def kind_by_name(name: str) -> ModelKind | None:
    """Returns the kind that a repo's or a file's name suggests, if that is not a chat model."""
    if _RERANKER.search(name):
        return "rerank"
    if says_embedding(name) or _EMBEDDER_FAMILY.search(name):
        return "embedding"
    return None
