"""Writes the F16 GGUF of a safetensors folder. It runs in a child process, with one tensor in memory at a time."""

import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.convert import FORMAT_VERSION, bert, idefics3, llama
from llamaserve.registry.convert.config import BertConfig, Idefics3Config, TransformerConfig, parse_config
from llamaserve.registry.convert.refusals import unsupported
from llamaserve.registry.convert.safetensors_folder import SafetensorsFolder, Tensor

# Buffers that the engine computes for itself, and BERT's heads for tasks other than ours.
_NOT_NEEDED = re.compile(
    r"rotary_emb\.inv_freq$|embeddings\.position_ids$|^cls\.|^(bert\.|roberta\.)?pooler\."
    r"|^lm_head\.(bias$|dense\.|layer_norm\.|decoder\.)"
)


def write_f16(source: Path, target: Path, on_progress: Callable[[float], None]) -> None:
    folder = SafetensorsFolder(source)
    config = parse_config(folder.json("config.json"))
    # The tensors come first: their shapes confirm the sizes that the metadata is built from.
    if isinstance(config, BertConfig):
        tensors = list(bert.tensors(folder, config))
        out = _new_model_writer(target, "bert", config)
        bert.add_metadata(out, folder, config)
    else:
        tensors = list(llama.tensors(folder, config))
        out = _new_model_writer(target, config.architecture, config)
        llama.add_metadata(out, folder, config)
    if isinstance(config, Idefics3Config):
        list(idefics3.tensors(folder, config))  # they go in a file of their own, but are checked now
    if unknown := sorted(name for name in folder.unused if not _NOT_NEEDED.search(name)):
        raise unsupported(f"it has weights that its architecture doesn't use, such as {unknown[0]!r:.80}")
    save(out, tensors, target, on_progress)


def write_projector(source: Path, target: Path, on_progress: Callable[[float], None]) -> None:
    folder = SafetensorsFolder(source)
    config = parse_config(folder.json("config.json"))
    assert isinstance(config, Idefics3Config)
    tensors = list(idefics3.tensors(folder, config))
    out = _new_writer(target, "clip")
    idefics3.add_metadata(out, folder, config)
    save(out, tensors, target, on_progress)


def save(out: gguf.GGUFWriter, tensors: Sequence[Tensor], target: Path, on_progress: Callable[[float], None]) -> None:
    """Writes the metadata and the tensors, and closes `out`. A full disk gets an error that gives the sizes."""
    total = sum(tensor.nbytes for tensor in tensors)
    for tensor in tensors:
        out.add_tensor_info(tensor.name, tensor.shape, np.dtype(tensor.dtype), tensor.nbytes)
    try:
        with closing(out):  # Windows can't delete what is open
            out.write_header_to_file()
            out.write_kv_data_to_file()
            out.write_ti_data_to_file()
            written = 0
            for tensor in tensors:
                out.write_tensor_data(tensor.read())
                written += tensor.nbytes
                on_progress(written / total)
    except OSError as error:
        raise ModelUnavailable(
            f"Can't write the converted model ({error}). It takes {total >> 20} MiB before "
            f"quantising, and the disk has {shutil.disk_usage(target.parent).free >> 20} MiB left. "
            "Make room there, or set LLAMASERVE_CACHE_DIR to another folder."
        ) from error


def _new_writer(target: Path, architecture: str) -> gguf.GGUFWriter:
    out = gguf.GGUFWriter(target, architecture)
    out.add_uint32("llamaserve.converter_version", FORMAT_VERSION)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    return out


def _new_model_writer(target: Path, architecture: str, config: TransformerConfig) -> gguf.GGUFWriter:
    out = _new_writer(target, architecture)
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.context)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    return out
