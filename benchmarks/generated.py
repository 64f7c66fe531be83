"""Writes a dense, a hybrid and a mixture model with random weights, for races that can download nothing."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from benchmarks import hybrid
from benchmarks.hybrid import Size
from llamaserve.registry.catalog.shipped import SHIPPED_PATH
from llamaserve.registry.tiny_model import random_q4_k

KINDS = "dense", "hybrid", "mixture"
_FULL = Size(width=2048, blocks=24, feed_forward=8192, heads=16, head=128, quantized=True, noise=1)
_SMALL = Size(width=256, blocks=4, feed_forward=2048, heads=2, head=128, quantized=True, noise=1)
_EXPERTS, _EXPERTS_USED = 32, 4
_TEMPLATE = SHIPPED_PATH.parent / "chat/rendering/templates/chatml.jinja"
# Printable ASCII alone, so that no reply ends in half a character. BPE writes a space as Ġ, and a line break as Ċ.
_LETTERS = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
_MARKERS = ["<|im_start|>", "<|im_end|>"]


def find_or_write(folder: Path, kind: str, *, small: bool) -> Path:
    path = folder / f"{kind}{'-small' * small}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write(path.with_suffix(".part"), kind, _SMALL if small else _FULL).rename(path)
    return path


def _write(path: Path, kind: str, size: Size) -> Path:
    def add_vocabulary(out: gguf.GGUFWriter) -> int:
        return _add_vocabulary(out, 8 * size.width)

    if kind == "hybrid":
        return hybrid.write(path, add_vocabulary, size)
    out, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    if kind == "mixture":
        size = replace(size, feed_forward=size.feed_forward // 8)
        out.add_expert_count(_EXPERTS)
        out.add_expert_used_count(_EXPERTS_USED)
    out.add_context_length(32768)
    out.add_embedding_length(size.width)
    out.add_block_count(size.blocks)
    out.add_feed_forward_length(size.feed_forward)
    out.add_head_count(size.heads)
    out.add_head_count_kv(hybrid.kv_heads(size))
    out.add_layer_norm_rms_eps(1e-5)
    for name, shape in _tensors(size, add_vocabulary(out), is_mixture=kind == "mixture"):
        if len(shape) == 1:
            out.add_tensor(name, np.ones(shape, np.float32))
        elif "gate_inp" in name:
            out.add_tensor(name, random.standard_normal(shape, np.float32) / size.width**0.5)
        else:
            out.add_tensor(name, random_q4_k(random, *shape), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def _tensors(size: Size, vocabulary: int, *, is_mixture: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, kv_width = size.width, hybrid.kv_heads(size) * size.head
    experts, suffix = ((_EXPERTS,), "_exps") if is_mixture else ((), "")
    block = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*experts, size.feed_forward, width),
        f"ffn_up{suffix}": (*experts, size.feed_forward, width),
        f"ffn_down{suffix}": (*experts, width, size.feed_forward),
    }
    if is_mixture:
        block["ffn_gate_inp"] = _EXPERTS, width
    yield "token_embd.weight", (vocabulary, width)
    yield "output.weight", (vocabulary, width)
    yield "output_norm.weight", (width,)
    for index in range(size.blocks):
        yield from ((f"blk.{index}.{name}.weight", shape) for name, shape in block.items())


def _add_vocabulary(out: gguf.GGUFWriter, count: int) -> int:
    """Writes tokens with which a prompt has one token for each character."""
    words = [f"Ġ{number}" for number in range(count - len(_LETTERS) - len(_MARKERS))]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list([*_LETTERS, *words, *_MARKERS])
    out.add_token_types([gguf.TokenType.NORMAL] * (count - len(_MARKERS)) + [gguf.TokenType.CONTROL] * len(_MARKERS))
    out.add_token_merges(["Ġ 0"])
    out.add_bos_token_id(count - 2)
    out.add_eos_token_id(count - 1)
    out.add_add_bos_token(False)
    out.add_chat_template(_TEMPLATE.read_text(encoding="utf-8"))
    return count
