"""Random LoRA adapters, laid out as PEFT saves them."""

import json
from pathlib import Path

import gguf
import numpy as np

from tests.support.checkpoints import safetensors

MODULES = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")}
MODULES |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}


def write_peft_adapter(folder: Path, base: Path, seed: int = 0, rank: int = 4, strength: float = 1.0) -> Path:
    """Fits the GGUF `base`. At strength 1, each matrix changes by a fifth of its own norm, which changes replies."""
    rng, factors = np.random.default_rng(seed), {}
    for tensor in gguf.GGUFReader(base).tensors:
        match tensor.name.split("."):
            case ["blk", layer, kind, "weight"] if kind in MODULES:
                columns, rows = map(int, tensor.shape)
                spread = gguf.dequantize(tensor.data[:64], tensor.tensor_type).std()
                a, b = rng.normal(size=(rank, columns)), rng.normal(size=(rows, rank))
                factors[f"model.layers.{layer}.{MODULES[kind]}"] = a / rank**0.5, b * spread * strength / 10
    return write_factors(folder, factors, r=rank, lora_alpha=2 * rank)


def write_factors(folder, factors, whole=None, **config):
    """`factors` has A and B by module, and `whole` any other tensors."""
    tensors = dict(whole or {})
    for module, pair in factors.items():
        for half, values in zip("AB", pair, strict=True):
            suffix = f"lora_embedding_{half}" if module.endswith("embed_tokens") else f"lora_{half}.weight"
            tensors[f"base_model.model.{module}.{suffix}"] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config), encoding="utf-8")
    (folder / "adapter_model.safetensors").write_bytes(safetensors(tensors, "F32"))
    return folder
