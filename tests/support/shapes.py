"""Sparse GGUFs with the published shapes of large models, at Q4_K_M. They take no disk, and suit only dry loads."""

import os
from dataclasses import dataclass

import gguf
import numpy as np
import pytest

Type = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class Shape:
    blocks: int
    width: int
    heads: int
    kv_heads: int
    head: int
    feed_forward: int
    vocabulary: int
    context: int
    tied: bool = False
    experts: int = 0
    window: int = 0

    def write(self, path):
        if os.name == "nt":
            pytest.skip("Windows would give the file its full size, of up to 40 GB")
        out = gguf.GGUFWriter(path, "qwen3moe" if self.experts else "gemma3" if self.window else "llama")
        self._add_metadata(out)
        size = 0
        for name, shape, kind in self._tensors():
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            length = int(np.prod(shape)) // block * block_bytes
            out.add_tensor_info(name, shape, np.dtype(np.float32), length, raw_dtype=kind)
            size += length + out.data_alignment
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_ti_data_to_file()
        out.close()
        os.truncate(path, path.stat().st_size + size)
        return path

    def _add_metadata(self, out):
        out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
        out.add_context_length(self.context)
        out.add_embedding_length(self.width)
        out.add_block_count(self.blocks)
        out.add_feed_forward_length(self.feed_forward)
        out.add_head_count(self.heads)
        out.add_head_count_kv(self.kv_heads)
        out.add_key_length(self.head)
        out.add_value_length(self.head)
        out.add_layer_norm_rms_eps(1e-5)
        if self.experts:
            out.add_expert_count(self.experts)
            out.add_expert_used_count(8)
            out.add_expert_feed_forward_length(self.feed_forward)
        if self.window:
            out.add_sliding_window(self.window)
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("gpt-2")
        out.add_token_list([f"{id:x}" for id in range(self.vocabulary)])
        out.add_token_merges(["1 0"])

    def _tensors(self):
        table = (self.vocabulary, self.width)
        yield "token_embd.weight", table, Type.Q6_K if self.tied else Type.Q4_K
        yield "output_norm.weight", (self.width,), Type.F32
        if not self.tied:
            yield "output.weight", table, Type.Q6_K
        for block in range(self.blocks):
            yield from ((f"blk.{block}.{name}.weight", *tensor) for name, tensor in self._block(block).items())

    def _block(self, index):
        # Q4_K_M gives two tensors more bits in the first and last eighth of the blocks, and in every third between.
        eighth = self.blocks // 8
        richer = index < eighth or index >= 7 * self.blocks // 8 or (index - eighth) % 3 == 2
        mixed = Type.Q6_K if richer else Type.Q4_K
        width, queries, keys = self.width, self.heads * self.head, self.kv_heads * self.head
        each, suffix = ((self.experts,), "_exps") if self.experts else ((), "")
        tensors = {
            "attn_norm": ((width,), Type.F32),
            "attn_q": ((queries, width), Type.Q4_K),
            "attn_k": ((keys, width), Type.Q4_K),
            "attn_v": ((keys, width), mixed),
            "attn_output": ((width, queries), Type.Q4_K),
            "ffn_norm": ((width,), Type.F32),
            f"ffn_gate{suffix}": ((*each, self.feed_forward, width), Type.Q4_K),
            f"ffn_up{suffix}": ((*each, self.feed_forward, width), Type.Q4_K),
            f"ffn_down{suffix}": ((*each, width, self.feed_forward), mixed),
        }
        if self.experts:
            tensors["ffn_gate_inp"] = ((self.experts, width), Type.F32)
        if self.window:
            tensors["post_attention_norm"] = tensors["post_ffw_norm"] = ((width,), Type.F32)
        if self.experts or self.window:
            tensors["attn_q_norm"] = tensors["attn_k_norm"] = ((self.head,), Type.F32)
        return tensors


PUBLISHED = {
    "Llama 3.2 1B": Shape(16, 2048, 32, 8, 64, 8192, 128256, 131072, tied=True),
    "Llama 3 8B": Shape(32, 4096, 32, 8, 128, 14336, 128256, 8192),
    "Llama 3 70B": Shape(80, 8192, 64, 8, 128, 28672, 128256, 8192),
    "Qwen3 30B A3B": Shape(48, 2048, 32, 4, 128, 768, 151936, 40960, experts=128),
}
