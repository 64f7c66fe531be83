"""Writes the F16 GGUF of a checkpoint. Runs in a child process, with one tensor in memory at a time."""

import math
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.convert import FORMAT_VERSION, bert, idefics3, llama
from llamaserve.registry.convert.checkpoint import Checkpoint, Tensor
from llamaserve.registry.convert.config import BertConfig, Idefics3Config, TransformerConfig, parse_config
from llamaserve.registry.convert.refusals import unsupported

# Buffers that the engine computes for itself, and BERT's heads for tasks other than ours.
_NOT_NEEDED = re.compile(
    r"rotary_emb\.inv_freq$|embeddings\.position_ids$|^cls\.|^(bert\.|roberta\.)?pooler\."
    r"|^lm_head\.(bias$|dense\.|layer_norm\.|decoder\.)"
)


def write_f16(source: Path, target: Path, on_progress: Callable[[float], None]) -> None:
    checkpoint = Checkpoint(source)
    config = parse_config(checkpoint.json("config.json"))
    # The tensors come first: their shapes vouch for the sizes that the metadata is built from.
    if isinstance(config, BertConfig):
        tensors = list(bert.tensors(checkpoint, config))
        out = _start(target, "bert", config)
        bert.add_metadata(out, checkpoint, config)
    else:
        tensors = list(llama.tensors(checkpoint, config))
        out = _start(target, config.architecture, config)
        llama.add_metadata(out, checkpoint, config)
    if isinstance(config, Idefics3Config):
        list(idefics3.tensors(checkpoint, config))  # they go in a file of their own, but are checked now
    if unknown := sorted(name for name in checkpoint.unused if not _NOT_NEEDED.search(name)):
        raise unsupported(f"it has weights that its architecture doesn't use, such as {unknown[0]!r:.80}")
    save(out, tensors, target, on_progress)


def write_projector(source: Path, target: Path, on_progress: Callable[[float], None]) -> None:
    checkpoint = Checkpoint(source)
    config = parse_config(checkpoint.json("config.json"))
    assert isinstance(config, Idefics3Config)
    tensors, out = list(idefics3.tensors(checkpoint, config)), _open(target, "clip")
    idefics3.add_metadata(out, checkpoint, config)
    save(out, tensors, target, on_progress)


def save(out: gguf.GGUFWriter, tensors: Sequence[Tensor], target: Path, on_progress: Callable[[float], None]) -> None:
    try:
        with closing(out):  # Windows can't delete what is open
            _write(out, tensors, on_progress)
    except OSError as error:
        raise ModelUnavailable(
            f"Can't write the converted model ({error}). It takes {sum(map(_bytes, tensors)) >> 20} MiB before "
            f"quantising, and the disk has {shutil.disk_usage(target.parent).free >> 20} MiB left. "
            "Make room there, or set LLAMASERVE_CACHE_DIR to another folder."
        ) from error


def _open(target: Path, architecture: str) -> gguf.GGUFWriter:
    out = gguf.GGUFWriter(target, architecture)
    out.add_uint32("llamaserve.converter_version", FORMAT_VERSION)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    return out


def _start(target: Path, architecture: str, config: TransformerConfig) -> gguf.GGUFWriter:
    out = _open(target, architecture)
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.context)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    return out


def _write(out: gguf.GGUFWriter, tensors: Sequence[Tensor], on_progress: Callable[[float], None]) -> None:
    for tensor in tensors:
        out.add_tensor_info(tensor.name, tensor.shape, np.dtype(tensor.dtype), _bytes(tensor))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    total, written = sum(map(_bytes, tensors)), 0
    for tensor in tensors:
        out.write_tensor_data(tensor.read())
        written += _bytes(tensor)
        on_progress(written / total)


def _bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
