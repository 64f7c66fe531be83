"""Hands rope settings to the engine, and reports those that it drops."""

import ctypes
import math

import llama_cpp
import numpy as np

from llamaserve.core.events import Notice
from llamaserve.core.model.spec import Rope
from llamaserve.llama.log import Transcript
from llamaserve.llama.log_patterns import sliding_window_rope

_SCALINGS = {"none": 0, "linear": 1, "yarn": 2}
_INT, _FLOAT, _TEXT = 0, 1, 3


def metadata_overrides(architecture: str, rope: Rope) -> ctypes.Array[llama_cpp.llama_model_kv_override]:
    """Returns overrides that load a model as if its file held these values, so that derived ones follow too."""
    wanted = [
        ("scaling.type", _TEXT, "val_str", rope.scaling and rope.scaling.encode()),
        ("scaling.factor", _FLOAT, "val_f64", rope.factor),
        ("scaling.original_context_length", _INT, "val_i64", rope.original_context),
        ("freq_base", _FLOAT, "val_f64", rope.base),
    ]
    given = [entry for entry in wanted if entry[-1] is not None]
    overrides = (llama_cpp.llama_model_kv_override * (len(given) + 1))()  # an empty key ends the list
    for override, (key, tag, field, value) in zip(overrides, given, strict=False):
        override.key = f"{architecture}.rope.{key}".encode()[:127]
        override.tag = tag
        setattr(override.value, field, value)
    return overrides


def set_on_context(params: llama_cpp.llama_context_params, rope: Rope) -> None:
    """Sets the same values on the context, for architectures that put their own in place of the file's."""
    if rope.scaling:
        params.rope_scaling_type = _SCALINGS[rope.scaling]
    if rope.factor:
        params.rope_freq_scale = float(np.float32(1) / np.float32(rope.factor))  # rounded as the engine rounds a file's
    params.rope_freq_base = rope.base or 0
    params.yarn_orig_ctx = rope.original_context or 0


def sliding_window_notices(rope: Rope, log: Transcript) -> tuple[Notice, ...]:
    """Returns a notice if the model's sliding-window layers ignore the written base or factor."""
    sliding = sliding_window_rope(log)
    kept = []
    if rope.base and not math.isclose(sliding.get("base", rope.base), rope.base, abs_tol=0.1):
        kept.append(f"their own base of {sliding['base']:g}")
    if rope.factor and not math.isclose(sliding.get("scale", 1 / rope.factor) * rope.factor, 1, rel_tol=1e-4):
        kept.append("their own scale")
    if not kept:
        return ()
    message = (
        f"`rope` applies to this model's full-attention layers only. Its sliding-window layers keep "
        f"{' and '.join(kept)}, which is enough for a longer context: they never look past their window."
    )
    return (Notice("rope_partly_applied", message),)
