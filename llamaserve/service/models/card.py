from dataclasses import dataclass
from typing import Literal

from llamaserve.core.model.info import ModelInfo, ModelKind
from llamaserve.core.model.spec import ModelSpec

ModelState = Literal["not_downloaded", "downloading", "converting", "on_disk", "loading", "loaded"]


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What is known of a model right now, without loading it."""

    spec: ModelSpec
    state: ModelState
    progress: float | None = None  # of the download, conversion or load: 0 to 1
    context: int | None = None  # the real one when loaded, the planned one on disk, else the catalog's number
    info: ModelInfo | None = None  # once the file has been read
    expected_kind: ModelKind | None = None  # until then
    has_vision: bool = False  # it has a projector on disk
    is_default: bool = False
    modified: float = 0  # the file's time
    device_bytes: int = 0  # of a loaded model, from the engine's buffers
    host_bytes: int = 0
    requests: int = 0  # running or waiting
    unloads_at: float | None = None

    @property
    def kind(self) -> ModelKind | None:
        """None while nothing tells it, which most likely means a chat model."""
        return self.info.kind if self.info else self.expected_kind
