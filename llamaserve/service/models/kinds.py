"""Tells a model's kind before the engine has read it, so that no list offers an embedder for chat."""

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.info import ModelKind
from llamaserve.core.model.kinds import kind_by_name
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.gguf_file import leading_metadata

_RANK_POOLING = 4  # a reranker's `pooling_type` in a GGUF


def expected_kind(spec: ModelSpec, files: ModelFiles | None) -> ModelKind | None:
    """Returns the kind that the entry, the file's first bytes or its name give. None is most likely a chat model."""
    if spec.pooling:
        return "embedding"
    metadata = leading_metadata(files.path) if files else {}
    architecture = metadata.get("general.architecture")
    pooling = metadata.get(f"{architecture}.pooling_type")
    if pooling:
        return "rerank" if pooling == _RANK_POOLING else "embedding"
    named = kind_by_name(spec.path.name if spec.path else spec.hf or "")
    if metadata.get(f"{architecture}.attention.causal") is False:
        return named or "embedding"
    return named
