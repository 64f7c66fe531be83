"""What the user wrote about one model."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from llamaserve.core.sampling import Sampling

KvType = Literal["f16", "q8_0", "q4_0"]


class Rope(BaseModel):
    """Position scaling. A field left out keeps the file's own value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scaling: Literal["none", "linear", "yarn"] | None = None
    factor: float | None = Field(None, gt=0)
    original_context: int | None = Field(None, gt=0)
    base: float | None = Field(None, gt=0)


class ModelSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    origins: dict[str, str] = {}  # key, such as "rope.base", to the file and line that set it

    path: Path | None = None
    hf: str | None = None
    aliases: tuple[str, ...] = ()
    context: int | Literal["auto"] = "auto"
    parallel: int = 4
    overflow: Literal["error", "trim"] = "error"
    rope: Rope = Rope()
    gpu_layers: int | Literal["auto", "all"] = "auto"
    gpu_memory: int | None = None  # bytes
    kv_cache: KvType | Literal["auto"] = "auto"
    max_tokens: int | None = None
    template: Path | str | None = None  # a file, or a built-in's name
    stop: tuple[str, ...] = ()
    loop_guard: bool = True
    sampling: Sampling = Sampling()
    speculation: Literal["auto", "off"] = "auto"
    rpc: tuple[str, ...] = ()
    idle_unload: float | None = None  # seconds
