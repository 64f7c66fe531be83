"""Converts the Llama architecture, which SmolLM3 and SmolVLM's text model share."""

import dataclasses
from collections.abc import Iterator

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaserve.registry.convert.config import LlamaConfig, RopeConfig
from llamaserve.registry.convert.refusals import reading
from llamaserve.registry.convert.safetensors_folder import Array, SafetensorsFolder, Tensor
from llamaserve.registry.convert.vocabulary import add_bpe


def add_metadata(out: gguf.GGUFWriter, folder: SafetensorsFolder, config: LlamaConfig) -> None:
    out.add_vocab_size(config.vocab_size)
    out.add_head_count_kv(config.kv_heads)
    out.add_key_length(config.head_size)
    out.add_value_length(config.head_size)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(out, config)
    add_bpe(out, folder, config.vocab_size)
    _add_generation_settings(out, folder, config)


def tensors(folder: SafetensorsFolder, config: LlamaConfig) -> Iterator[Tensor]:
    """Yields the GGUF's tensors, each mapped from its name in Transformers."""
    table = (config.vocab_size, config.hidden_size)
    yield folder.tensor("token_embd.weight", f"{config.text_root}.embed_tokens.weight", table)
    if config.rope and config.rope.type == "llama3":
        factors = _llama3_factors(config, config.rope)
        yield Tensor("rope_freqs.weight", factors.shape, np.float32, lambda: factors)
    for layer in range(config.num_hidden_layers):
        yield from _layer_tensors(folder, config, f"blk.{layer}", f"{config.text_root}.layers.{layer}")
    yield folder.tensor("output_norm.weight", f"{config.text_root}.norm.weight", (config.hidden_size,))
    if "lm_head.weight" in folder.shapes or not config.tie_word_embeddings:
        yield folder.tensor("output.weight", "lm_head.weight", table)


def _layer_tensors(folder: SafetensorsFolder, config: LlamaConfig, block: str, layer: str) -> Iterator[Tensor]:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size

    def part(name: str, source: str, shape: tuple[int, ...], bias: bool = False) -> Iterator[Tensor]:
        yield folder.tensor(f"{block}.{name}.weight", f"{layer}.{source}.weight", shape)
        if bias:
            yield folder.tensor(f"{block}.{name}.bias", f"{layer}.{source}.bias", shape[:1])

    yield from part("attn_norm", "input_layernorm", (width,))
    for name, source, rows in ("attn_q", "self_attn.q_proj", queries), ("attn_k", "self_attn.k_proj", keys):
        for tensor in part(name, source, (rows, width), config.attention_bias):
            yield _reorder_for_rope(tensor, config.head_size)
    yield from part("attn_v", "self_attn.v_proj", (keys, width), config.attention_bias)
    yield from part("attn_output", "self_attn.o_proj", (width, queries), config.attention_bias)
    yield from part("ffn_norm", "post_attention_layernorm", (width,))
    yield from part("ffn_gate", "mlp.gate_proj", (inner, width), config.mlp_bias)
    yield from part("ffn_up", "mlp.up_proj", (inner, width), config.mlp_bias)
    yield from part("ffn_down", "mlp.down_proj", (width, inner), config.mlp_bias)


def rope_order(rows: int, head_size: int) -> NDArray[np.intp]:
    """Returns the engine's order of rows. RoPE pairs neighbours there, and rows half a head apart in Transformers."""
    return np.arange(rows).reshape(-1, 2, head_size // 2).transpose(0, 2, 1).ravel()


def _reorder_for_rope(tensor: Tensor, head_size: int) -> Tensor:
    return dataclasses.replace(tensor, read=lambda: tensor.read()[rope_order(tensor.shape[0], head_size)])


def _add_rope(out: gguf.GGUFWriter, config: LlamaConfig) -> None:
    out.add_rope_dimension_count(config.head_size)
    out.add_rope_freq_base(config.rope_base)
    rope = config.rope or RopeConfig()
    if rope.type in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(rope.type))
        out.add_rope_scaling_factor(rope.factor)
    if rope.type == "yarn":
        out.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings or config.max_position_embeddings)
        if rope.beta_fast:
            out.add_rope_scaling_yarn_beta_fast(rope.beta_fast)
        if rope.beta_slow:
            out.add_rope_scaling_yarn_beta_slow(rope.beta_slow)


def _llama3_factors(config: LlamaConfig, rope: RopeConfig) -> Array:
    """Returns what each RoPE frequency is divided by: 1 for fast ones, `factor` for slow ones, and a blend between."""
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = (rope.original_max_position_embeddings or config.max_position_embeddings) * frequencies / (2 * np.pi)
    unscaled_share = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return np.asarray(1 / (unscaled_share + (1 - unscaled_share) / rope.factor), np.float32)


def _add_generation_settings(out: gguf.GGUFWriter, folder: SafetensorsFolder, config: LlamaConfig) -> None:
    """Adds the end tokens and the sampling defaults of generation_config.json."""
    with reading("generation_config.json"):
        settings = folder.json("generation_config.json", {})
        listed = [*_as_list(settings.get("eos_token_id")), *_as_list(config.eos_token_id)]
        ends = dict.fromkeys(int(token) for token in listed if 0 <= token < config.vocab_size)
        out.add_array("tokenizer.ggml.eos_token_ids", list(ends))
        for key, add in (
            ("temperature", out.add_sampling_temp),
            ("top_p", out.add_sampling_top_p),
            ("min_p", out.add_sampling_min_p),
            ("repetition_penalty", out.add_sampling_penalty_repeat),
        ):
            if settings.get(key) is not None:
                add(float(settings[key]))
        if settings.get("top_k") is not None:
            out.add_sampling_top_k(min(int(settings["top_k"]), config.vocab_size))


def _as_list(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []
