"""What the model routes say about one model."""

from dataclasses import dataclass
from typing import Literal

from llamaserve.chat.format import ChatFormat
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.info import ModelInfo, ModelKind
from llamaserve.core.model.kinds import kind_by_name
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.gguf_file import RANK_POOLING, leading_metadata
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pooled_model import PooledModel

ModelState = Literal["not_downloaded", "downloading", "converting", "on_disk", "loading", "loaded"]


@dataclass(kw_only=True)
class ModelCard:
    """What is known of a model right now, without downloading or loading it."""

    spec: ModelSpec
    state: ModelState = "not_downloaded"
    progress: float | None = None  # of the download, conversion or load: 0 to 1
    context: int | None = None  # the real one when loaded, the planned one on disk, else the catalog's number
    info: ModelInfo | None = None  # set once the engine has read the file
    expected_kind: ModelKind | None = None  # stands in for `info.kind` until then
    chat_format: ChatFormat | None = None  # never set in a list, which has no time to compile templates
    has_vision: bool = False  # it has a projector on disk
    is_default: bool = False
    modified: float = 0  # the file's time
    device_bytes: int = 0  # of a loaded model, from the engine's buffers
    host_bytes: int = 0
    requests: int = 0  # running or waiting
    unloads_at: float | None = None

    @property
    def kind(self) -> ModelKind | None:
        """The model's kind, or None if nothing tells it yet, which most likely means a chat model."""
        return self.info.kind if self.info else self.expected_kind

    @property
    def chats(self) -> bool:
        return self.kind in ("chat", None)

    @property
    def architecture(self) -> str:
        return self.info.architecture if self.info else "unknown"

    @property
    def capabilities(self) -> list[str]:
        """What the model can do, in Ollama's words."""
        has = {
            "completion": self.chats,
            "tools": self.chats,  # a template without tools gets a generic prompt
            "embedding": self.kind == "embedding",
            "rerank": self.kind == "rerank",
            "thinking": self.chat_format and self.chat_format.thinks,
            "insert": self.chats and self.info and "middle" in self.info.vocabulary.infill,
            "vision": self.has_vision,
        }
        return [name for name in has if has[name]]

    @property
    def template(self) -> str:
        return self.chat_format.template_source if self.chat_format else ""

    def set_pool_state(self, in_pool: list[PooledModel], on_disk: Loadable | None) -> None:
        """Fills in the state of a model that is loading or loaded.

        After an edit it may be in the pool twice: the old worker finishes its replies while the newest takes over.
        """
        newest = in_pool[-1]
        self.state = "loaded" if newest.model else "loading"
        self.progress = newest.progress
        self.requests = sum(pooled.entries[self.spec.name].users for pooled in in_pool)
        model = newest.model
        if model:
            self.info = model.info
            self.device_bytes = sum(model.worker.loaded.device_buffers.values())
            self.host_bytes = model.worker.loaded.host_bytes
            self.unloads_at = newest.unloads_at
            if on_disk and on_disk.loads_like(newest.loadable):  # or else an edit has outdated this context
                self.context = model.context


def expected_kind(spec: ModelSpec, files: ModelFiles | None) -> ModelKind | None:
    """Guesses a model's kind from its entry, its file's first bytes or its name. None is most likely a chat model.

    This needs no dry load, so no list offers an embedder for chat while the engine has yet to read it.
    """
    if spec.pooling:
        return "embedding"
    metadata = leading_metadata(files.path) if files else {}
    architecture = metadata.get("general.architecture")
    pooling = metadata.get(f"{architecture}.pooling_type")
    if pooling:
        return "rerank" if pooling == RANK_POOLING else "embedding"
    named = kind_by_name(spec.path.name if spec.path else spec.hf or "")
    if metadata.get(f"{architecture}.attention.causal") is False:
        return named or "embedding"
    return named
