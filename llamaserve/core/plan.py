"""How a model is to be loaded, with every `auto` resolved."""

from dataclasses import dataclass, field
from pathlib import Path

from llamaserve.core.model_info import ModelKind
from llamaserve.core.notice import Notice
from llamaserve.core.spec import KvType, Rope


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    path: Path
    context: int
    kind: ModelKind = "chat"
    parallel: int = 4
    kv_cache: KvType = "f16"
    rope: Rope = field(default_factory=Rope)
    gpu_layers: int = 0
    rpc: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    options: LoadOptions
    device_bytes: int
    host_bytes: int
    notices: tuple[Notice, ...] = ()
