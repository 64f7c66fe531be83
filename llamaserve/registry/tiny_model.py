"""Writes a model of 1 MB with random weights. It says nothing sensible, but runs the kernels that real models run."""

from pathlib import Path

import gguf
import numpy as np

_WIDTH, _HEADS, _BLOCKS = 256, 4, 2
_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
_TYPES = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
_MATRICES = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), gguf.GGMLQuantizationType.Q8_0)
_MATRICES |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), gguf.GGMLQuantizationType.Q4_0)


def write_tiny_model(path: Path, *, quantized: bool = True) -> Path:
    out, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    out.add_context_length(512)
    out.add_embedding_length(_WIDTH)
    out.add_feed_forward_length(_WIDTH)
    out.add_block_count(_BLOCKS)
    out.add_head_count(_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("llama")
    out.add_token_list(_TOKENS)
    out.add_token_types(_TYPES)

    def add_matrix(name: str, rows: int, kind: gguf.GGMLQuantizationType) -> None:
        weights = random.standard_normal((rows, _WIDTH), np.float32) / _WIDTH**0.5
        out.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)

    for name in ("token_embd", "output"):
        add_matrix(name, len(_TOKENS), gguf.GGMLQuantizationType.F16)
    out.add_tensor("output_norm.weight", np.ones(_WIDTH, np.float32))
    for block in range(_BLOCKS):
        for name, kind in _MATRICES.items():
            add_matrix(f"blk.{block}.{name}", _WIDTH, kind if quantized else gguf.GGMLQuantizationType.F16)
        for name in ("attn_norm", "ffn_norm"):
            out.add_tensor(f"blk.{block}.{name}.weight", np.ones(_WIDTH, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
