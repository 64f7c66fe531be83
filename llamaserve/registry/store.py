"""Where each model's GGUF is, and how it gets there."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from llamaserve.core.spec import ModelSpec
from llamaserve.registry.gguf_file import check_gguf, parts
from llamaserve.registry.ledger import Ledger
from llamaserve.registry.stamp import stamp

OnProgress = Callable[[Literal["downloading", "converting"], float], None]


class Store:
    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir
        self.ledger = Ledger(cache_dir)

    def local_path(self, spec: ModelSpec) -> Path | None:
        return parts(spec.path)[0] if spec.path and stamp(spec.path) else None

    def pulled(self) -> list[str]:
        return []

    def fetch(self, spec: ModelSpec, on_progress: OnProgress) -> Path:
        assert spec.path
        check_gguf(spec.path)
        return parts(spec.path)[0]
