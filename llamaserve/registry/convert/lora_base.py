"""Maps the modules that PEFT names to the tensors of a base model's GGUF, and to the order of their rows."""

import re
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaserve.core.errors import BadModelFile
from llamaserve.core.files import parts_of
from llamaserve.registry.convert.llama import rope_order
from llamaserve.registry.gguf_file import check_gguf

Order = NDArray[np.intp] | slice

EMBEDDINGS, OUTPUT = "token_embd.weight", "output.weight"
# A wrong order raises no error and only makes replies worse, so architectures that aren't listed are refused.
_ROPE_INTERLEAVED = "llama", "granite", "smollm3"
ARCHITECTURES = (*_ROPE_INTERLEAVED, "qwen2", "qwen3", "qwen35", "gemma", "gemma2", "gemma3", "gemma4")

_MATRICES: Mapping[str, str] = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
}
_TEXT_MODULE = re.compile(r"(?:(?:model|language_model|text_model)\.)*(?:layers\.(?P<layer>\d+)\.)?(?P<part>.+)")


def tensor_name(module: str) -> str | None:
    """Returns the GGUF's name for a module of the text model, or None for any other module."""
    found = _TEXT_MODULE.fullmatch(module)
    if not found:
        return None
    if found["layer"] is None:
        return {"embed_tokens": EMBEDDINGS, "lm_head": OUTPUT}.get(found["part"])
    return f"blk.{found['layer']}.{_MATRICES[found['part']]}.weight" if found["part"] in _MATRICES else None


class BaseGguf:
    def __init__(self, path: Path) -> None:
        check_gguf(path)
        self.path = path
        try:
            parts = [gguf.GGUFReader(part) for part in parts_of(path)]
            self._fields = parts[0].fields
            self.architecture = str(self._fields["general.architecture"].contents())
        except (ValueError, LookupError, OverflowError) as error:
            raise BadModelFile(f"{path} is cut short or corrupt ({error!r:.200}). Download it again.") from None
        self.shapes = {each.name: tuple(map(int, each.shape[::-1])) for part in parts for each in part.tensors}

    def orders(self, name: str) -> tuple[Order, Order]:
        """Returns the indices that put this matrix's rows, and its columns, from Transformers' order in the GGUF's."""
        kind = name.split(".")[-2]
        rows, columns = self.shapes[name]
        same = slice(None)
        if kind in ("attn_q", "attn_k") and self.architecture in _ROPE_INTERLEAVED:
            queries = self.shapes[name.replace("attn_k", "attn_q")][0]
            return rope_order(rows, queries // self._read_count("attention.head_count")), same
        if kind == "attn_qkv":
            first = rows - self._read_count("ssm.inner_size")
            return np.concatenate([np.arange(first), first + self._value_order(rows - first)]), same
        if kind in ("attn_gate", "ssm_alpha", "ssm_beta"):
            return self._value_order(rows), same
        return same, (self._value_order(columns) if kind == "ssm_out" else same)

    def _value_order(self, size: int) -> NDArray[np.intp]:
        """Returns the order of linear attention's value heads: Transformers groups them, and the engine interleaves."""
        keys, values = self._read_count("ssm.group_count"), self._read_count("ssm.time_step_rank")
        return np.arange(size).reshape(keys, values // keys, -1).transpose(1, 0, 2).ravel()

    def _read_count(self, key: str) -> int:
        field = self._fields.get(f"{self.architecture}.{key}")
        value = field.contents() if field else None
        if not isinstance(value, int) or value <= 0:
            raise BadModelFile(f"{self.path} gives no single {key}, which converting an adapter needs. Use a GGUF one.")
        return value
