"""Writes models with random weights. They say nothing sensible, but run the kernels that real models run."""

from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType

_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
_TYPES = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
_HEAD = 64
# Each of a Q4_K block's eight parts gets a scale of 2 and a minimum of 15, so its weights are the odd numbers from
# -15 to 15, times the block's own scale.
_Q4_K_SCALES = [2] * 4 + [15] * 4 + [0xF2] * 4
_Q4_K_DEVIATION = 9.2


def write_tiny_model(path: Path, *, quantized: bool = True) -> Path:
    """Writes a model of 1 MB, for checking that an engine computes rightly."""
    out, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)

    def add_matrix(name: str, rows: int, columns: int) -> None:
        kind = Type.F16
        if quantized and name.startswith("blk."):
            kind = Type.Q8_0 if ".attn_" in name else Type.Q4_0
        weights = random.standard_normal((rows, columns), np.float32) / columns**0.5
        out.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)

    _write_llama(out, add_matrix, blocks=2, width=256, kv_width=256, feed_forward=256, context=512)
    return path


def write_timing_model(path: Path) -> Path:
    """Writes a model of 200 MB, for timing: six blocks of a 1B model's shape, which no processor's cache holds."""
    out, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)

    def add_matrix(name: str, rows: int, columns: int) -> None:
        out.add_tensor(name, random_q4_k(random, rows, columns), raw_dtype=Type.Q4_K)

    _write_llama(out, add_matrix, blocks=6, width=2048, kv_width=512, feed_forward=8192, context=4096)
    return path


def random_q4_k(random: np.random.Generator, *shape: int) -> np.ndarray:
    """Returns the bytes of a random Q4_K tensor whose rows have a length near 1. Nothing is quantized: it is quick."""
    *rows, columns = shape
    weights_per_block, block_bytes = gguf.GGML_QUANT_SIZES[Type.Q4_K]
    blocks = random.integers(0, 256, (*rows, columns // weights_per_block, block_bytes), np.uint8)
    blocks[..., :4] = np.full(2, 1 / _Q4_K_DEVIATION / columns**0.5, np.float16).view(np.uint8)
    blocks[..., 4:16] = _Q4_K_SCALES
    return blocks.reshape(*rows, -1)


def _write_llama(
    out: gguf.GGUFWriter,
    add_matrix: Callable[[str, int, int], None],
    *,
    blocks: int,
    width: int,
    kv_width: int,
    feed_forward: int,
    context: int,
) -> None:
    out.add_context_length(context)
    out.add_embedding_length(width)
    out.add_feed_forward_length(feed_forward)
    out.add_block_count(blocks)
    out.add_head_count(width // _HEAD)
    out.add_head_count_kv(kv_width // _HEAD)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("llama")
    out.add_token_list(_TOKENS)
    out.add_token_types(_TYPES)
    matrices = {
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        "ffn_gate": (feed_forward, width),
        "ffn_up": (feed_forward, width),
        "ffn_down": (width, feed_forward),
    }
    for name in ("token_embd", "output"):
        add_matrix(f"{name}.weight", len(_TOKENS), width)
    out.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for block in range(blocks):
        for name, shape in matrices.items():
            add_matrix(f"blk.{block}.{name}.weight", *shape)
        for name in ("attn_norm", "ffn_norm"):
            out.add_tensor(f"blk.{block}.{name}.weight", np.ones(width, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
