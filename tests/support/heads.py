"""Tiny models with an MTP head: Qwen's, inside the file or beside it, and Gemma's, which reads the model's cache."""

import gguf

from benchmarks import hybrid
from tests.support.random_models import (
    ATTENTION,
    FEED_FORWARD,
    HEAD,
    TOKENS,
    WIDTH,
    WINDOW,
    add_vocabulary,
    norms,
    write_random_tensors,
)

_NARROW = 32


def write_ring(path, noise=0, mtp=True, **options):
    """With no noise it walks a ring of its tokens, and its head is always right."""
    return hybrid.write(path, add_vocabulary, hybrid.TINY, mtp, noise, **options)


def write_ring_head(path, noise=0):
    return write_ring(path, noise, keeps=lambda name: not name.startswith("blk.") or name.startswith("blk.4."))


def write_gemma4(path):
    out = _gemma4_writer(path, "gemma4", WIDTH)
    out.add_embedding_length_per_layer_input(0)
    block = ATTENTION | FEED_FORWARD | norms("attn", "attn_q", "attn_k", "post_attention", "ffn", "post_ffw")
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output.weight": (len(TOKENS), WIDTH)} | norms("output")
    return write_random_tensors(out, path, shapes | _two_blocks(block))


def write_gemma4_head(path):
    out = _gemma4_writer(path, "gemma4-assistant", _NARROW)
    out.add_embedding_length_out(WIDTH)
    out.add_uint32("gemma4-assistant.nextn_predict_layers", 2)
    block = {f"{name}_norm.weight": (_NARROW,) for name in ("attn", "post_attention", "ffn", "post_ffw")}
    block |= {f"{name}.weight": (WIDTH, _NARROW) for name in ("attn_q", "ffn_gate", "ffn_up")}
    block |= {f"{name}.weight": (_NARROW, WIDTH) for name in ("attn_output", "ffn_down")}
    block |= norms("attn_q") | {"layer_output_scale.weight": (1,)}
    shapes = {"token_embd.weight": (len(TOKENS), _NARROW), "output_norm.weight": (_NARROW,)}
    shapes |= {"nextn.pre_projection.weight": (_NARROW, 2 * WIDTH), "nextn.post_projection.weight": (WIDTH, _NARROW)}
    return write_random_tensors(out, path, shapes | _two_blocks(block))


def _two_blocks(block):
    shapes = {f"blk.{index}.{name}": shape for index in range(2) for name, shape in block.items()}
    return shapes | {"rope_freqs.weight": (HEAD // 2,)}


def _gemma4_writer(path, architecture, width):
    out = gguf.GGUFWriter(path, architecture)
    out.add_context_length(4096)
    out.add_embedding_length(width)
    out.add_block_count(2)
    out.add_feed_forward_length(WIDTH)
    out.add_head_count(1)
    out.add_head_count_kv(1)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_sliding_window(WINDOW)
    out.add_sliding_window_pattern([True, False])
    for add in (out.add_key_length, out.add_value_length, out.add_key_length_swa, out.add_value_length_swa):
        add(HEAD)
    add_vocabulary(out)
    return out
