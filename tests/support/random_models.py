"""Tiny GGUFs with random weights, whose every logit depends on the whole context: a cache mistake shows at once."""

import gguf
import numpy as np

from tests.support.puppet import BYTE_CHARS
from tests.support.scripts import CHATML

WINDOW = 32
WIDTH = HEAD = 64
TOKENS = [*map(BYTE_CHARS.get, range(256)), BYTE_CHARS[0] + BYTE_CHARS[1], "<|im_start|>", "<|im_end|>"]
OPENER, CLOSER = len(TOKENS) - 2, len(TOKENS) - 1

SQUARE, VECTOR = (WIDTH, WIDTH), (WIDTH,)
FEED_FORWARD = {"ffn_gate.weight": SQUARE, "ffn_up.weight": SQUARE, "ffn_down.weight": SQUARE}
ATTENTION = {f"attn_{name}.weight": SQUARE for name in ("q", "k", "v", "output")}
DELTA_NET = {
    "attn_qkv.weight": (3 * WIDTH, WIDTH),
    "attn_gate.weight": SQUARE,
    "ssm_conv1d.weight": (3 * WIDTH, 4),
    "ssm_dt.bias": (1,),
    "ssm_a": (1,),
    "ssm_alpha.weight": (1, WIDTH),
    "ssm_beta.weight": (1, WIDTH),
    "ssm_out.weight": SQUARE,
}


def norms(*names):
    return {f"{name}_norm.weight": VECTOR for name in names}


BLOCKS = {
    "llama": [ATTENTION | norms("attn", "ffn")] * 2,
    "gemma3": [ATTENTION | norms("attn", "attn_q", "attn_k", "post_attention", "ffn", "post_ffw")] * 6,
    "qwen35": [DELTA_NET | norms("attn", "post_attention", "ssm")] * 3
    + [ATTENTION | {"attn_q.weight": (2 * WIDTH, WIDTH)} | norms("attn", "post_attention", "attn_q", "attn_k")],
}


def write_random_model(path, architecture, context=4096, seed=0, repeats=1, markers=(), experts=0):
    """`architecture` is "llama", "gemma3" (sliding window) or "qwen35" (hybrid). Returns `path`."""
    out = gguf.GGUFWriter(path, architecture)
    blocks = BLOCKS[architecture] * repeats
    _add_shape(out, architecture, context, len(blocks))
    add_vocabulary(out, markers)
    table = (len(TOKENS) + len(markers), WIDTH)
    shapes = {"token_embd.weight": table, "output.weight": table} | norms("output")
    feed_forward = FEED_FORWARD
    if experts:
        out.add_expert_count(experts)
        out.add_expert_used_count(2)
        feed_forward = {f"ffn_{name}_exps.weight": (experts, *SQUARE) for name in ("gate", "up", "down")}
        feed_forward["ffn_gate_inp.weight"] = experts, WIDTH
    for index, block in enumerate(blocks):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (block | feed_forward).items()}
    return write_random_tensors(out, path, shapes, seed)


def write_random_tensors(out, path, shapes, seed=0):
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        out.add_tensor(name, _weights(name, shape, rng).astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path


def _weights(name, shape, rng):
    if name.endswith(("norm.weight", "scale.weight", "rope_freqs.weight")):
        return np.ones(shape)
    if name.endswith("ssm_a"):
        return np.full(shape, -0.02)  # a slow decay, so that the recurrent state remembers
    scale = 1 if name == "token_embd.weight" else shape[-1] ** -0.5
    return rng.normal(size=shape) * scale * (4 if name.endswith("attn_output.weight") else 1)


def _add_shape(out, architecture, context, blocks):
    out.add_context_length(context)
    out.add_embedding_length(WIDTH)
    out.add_block_count(blocks)
    out.add_feed_forward_length(WIDTH)
    out.add_head_count(1)
    out.add_head_count_kv(1)
    out.add_layer_norm_rms_eps(1e-6)
    if architecture == "gemma3":
        out.add_sliding_window(WINDOW)
    if architecture == "qwen35":
        out.add_rope_dimension_sections([11, 11, 10, 0])
        out.add_ssm_conv_kernel(4)
        out.add_ssm_inner_size(WIDTH)
        out.add_ssm_state_size(HEAD)
        out.add_ssm_time_step_rank(1)
        out.add_ssm_group_count(1)


def add_vocabulary(out, markers=()):
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list([*TOKENS, *markers])
    out.add_token_types([gguf.TokenType.NORMAL] * OPENER + [gguf.TokenType.CONTROL] * (2 + len(markers)))
    out.add_token_merges([f"{BYTE_CHARS[0]} {BYTE_CHARS[1]}"])
    out.add_bos_token_id(OPENER)
    out.add_eos_token_id(CLOSER)
    out.add_add_bos_token(False)
    out.add_chat_template(CHATML)
    return len(TOKENS) + len(markers)


def write_split(path):
    """The same model in two parts. Returns their paths."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    out = gguf.GGUFWriter(path, architecture, split_max_tensors=(len(reader.tensors) + 1) // 2)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            out.add_key_value(key, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None)
    for tensor in reader.tensors:
        out.add_tensor(tensor.name, np.array(tensor.data))
    write_random_tensors(out, path, {})
    return sorted(path.parent.glob(f"{path.stem}-0000?-of-00002.gguf"))
