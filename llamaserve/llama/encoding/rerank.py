"""What a cross-encoder needs beyond the engine: BERT's second segment, and one kind of score from every head."""

import os
from ctypes import c_char_p, c_int, c_int64, c_void_p

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from llamaserve.core.errors import BadModelFile
from llamaserve.core.files import ModelFiles
from llamaserve.llama import native
from llamaserve.llama.loading.header import Header

_find_tensor = native.declare("gguf_find_tensor", c_int64, c_void_p, c_char_p)
_tensor_type = native.declare("gguf_get_tensor_type", c_int, c_void_p, c_int64)


class RerankHead:
    """Checks a reranker's scoring layers, and turns their output into one raw score."""

    def __init__(self, model: llama_cpp.llama_model_p, header: Header) -> None:
        self.width: int = llama_cpp.llama_model_n_cls_out(model)
        self._gives_probabilities = header.architecture in ("qwen3", "qwen3vl")  # of "yes" and of "no"
        if not {"cls.weight", "cls.output.weight"} & header.tensors.keys():
            raise BadModelFile("This GGUF has no scoring layer, so it can't rerank. Use another conversion of it.")
        if self.width != (2 if self._gives_probabilities else 1):
            raise BadModelFile(f"This model is a classifier with {self.width} labels. Choose a reranker instead.")
        # An encoder's head is a pooler and then a classifier. With one of them, the engine still gives a number.
        is_encoder = header.architecture == "bert" or header.get(".attention.causal", bool) is False
        if is_encoder and not {"cls.weight", "cls.output.weight"} <= header.tensors.keys():
            raise BadModelFile(
                "This GGUF lacks a layer of the reranker's head, so its scores and their order would be wrong. "
                "llama.cpp's converter drops BERT's pooler. Name the original safetensors repo under `hf:` instead, "
                "or choose another reranker."
            )

    def logits(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns each row's score. Probabilities of "yes" and "no" become their log odds."""
        if not self._gives_probabilities:
            return rows
        logs = np.log(np.maximum(rows, np.finfo(np.float32).tiny))
        return np.asarray(logs[:, :1] - logs[:, 1:], np.float32)


class Table:
    """An embedding table, read row by row from the model's file."""

    def __init__(self, data: NDArray[np.uint8], kind: gguf.GGMLQuantizationType, width: int) -> None:
        self._kind = kind
        self._rows = data.reshape(-1, gguf.quant_shape_to_byte_shape((width,), kind)[0])

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, indices: NDArray[np.int32]) -> NDArray[np.float32]:
        return np.asarray(gguf.dequantize(self._rows[indices], self._kind), np.float32)


class Segments:
    """Gives BERT its second segment. BERT adds one vector to the query's tokens and another to the document's.

    The engine adds the first to all. So it is given vectors instead of ids, with the difference already added.
    """

    def __init__(self, words: Table, types: Table) -> None:
        self._words = words
        first, second = types.rows(np.arange(2, dtype=np.int32))
        self._difference = second - first

    def vectors(self, tokens: NDArray[np.int32], in_document: NDArray[np.bool_]) -> NDArray[np.float32]:
        vectors = self._words.rows(tokens)
        vectors[in_document] += self._difference
        return vectors


def open_segments(model: llama_cpp.llama_model_p, files: ModelFiles) -> Segments | None:
    """Returns the model's segments, or None if it does not tell the two apart, as in RoBERTa's family."""
    vocab = llama_cpp.llama_model_get_vocab(model)
    if not vocab or llama_cpp.llama_vocab_type(vocab) != llama_cpp.LLAMA_VOCAB_TYPE_WPM:
        return None
    width = llama_cpp.llama_model_n_embd(model)
    words, types = _open_table(files, "token_embd.weight", width), _open_table(files, "token_types.weight", width)
    return Segments(words, types) if words and types and len(types) >= 2 else None


def _open_table(files: ModelFiles, name: str, width: int) -> Table | None:
    for part in files.weights:
        file = native.gguf_open(os.fsencode(part), native.GgufParams(no_alloc=True))
        if not file:
            raise BadModelFile(f"{part} changed while it was being loaded. Try again.")
        try:
            index = _find_tensor(file, name.encode())
            if index >= 0:
                offset = native.gguf_data_offset(file) + native.gguf_tensor_offset(file, index)
                data = np.memmap(part, np.uint8, "r", offset, native.gguf_tensor_size(file, index))
                return Table(data, gguf.GGMLQuantizationType(_tensor_type(file, index)), width)
        finally:
            native.gguf_free(file)
    return None
