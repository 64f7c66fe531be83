"""Chooses how an embedding model makes one vector of its tokens' states. Pure functions."""

from llamaserve.core.errors import BadModelFile
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.kinds import says_embedding
from llamaserve.core.model.spec import ModelSpec, Pooling


def pooling_override(spec: ModelSpec, files: ModelFiles, info: ModelInfo) -> Pooling | None:
    """Returns the pooling to use in place of the one in the file's `info`. It also makes the model an embedder."""
    if spec.pooling:
        return None if spec.pooling == info.pooling else spec.pooling
    if info.kind != "chat" or spec.template:
        return None
    # An early conversion of an embedder that is built on a decoder differs from a chat model only by its name. A
    # chat model's file name may tell how its embedding table was quantized, so that counts only without a template.
    if says_embedding(info.name) or (not info.template and says_embedding(files.path.name)):
        return "last"  # in a decoder, no other token has seen the whole text
    return None


def check_pooling(spec: ModelSpec, info: ModelInfo) -> None:
    """Refuses an encoder whose pooling is unknown. Mean and CLS are both common, and a wrong guess would not show."""
    if info.kind == "embedding" and not info.pooling:
        raise BadModelFile(
            f"The GGUF of {spec.name} does not say how its vectors are pooled. Add `pooling: mean`, `pooling: cls` or "
            "`pooling: last` to its catalog entry, as 1_Pooling/config.json in the original repo says."
        )
