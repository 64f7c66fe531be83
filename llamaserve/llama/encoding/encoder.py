"""Embeddings and rerank scores: many inputs to a step, one pooled row each."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from llamaserve.core.errors import BadModelFile, InvalidRequest, LlamaserveError
from llamaserve.core.events import Encoded
from llamaserve.core.model.spec import Rope
from llamaserve.core.requests import EmbedRequest, EncodeRequest, RerankRequest
from llamaserve.llama.adapters import Adapters
from llamaserve.llama.encoding.inputs import Input, InputReader, truncation_notices
from llamaserve.llama.encoding.rerank import RerankHead, open_segments
from llamaserve.llama.loading.header import Header, read_header
from llamaserve.llama.loading.model import LoadedModel

Rows = NDArray[np.float32]

# Attention is computed over a whole step and then masked, so on a CPU a larger step costs more for each token.
CPU_STEP = 256
DEVICE_STEP = 2048


class Encoder:
    def __init__(self, model: LoadedModel) -> None:
        header = read_header(model.options.files)
        reranks = model.options.kind == "rerank"
        self._model = model  # its pointers are freed with it
        self.adapters = Adapters(model)
        self._limit = _longest_input(model, header)
        self.step_tokens = min(self._limit, DEVICE_STEP if model.options.gpu_layers else CPU_STEP)
        self.step_inputs: int = llama_cpp.llama_n_seq_max(model.context)
        self._reader = InputReader(model.model, self._limit)
        self._width: int = llama_cpp.llama_model_n_embd_out(model.model)
        self._head = RerankHead(model.model, header) if reranks else None
        self._segments = open_segments(model.model, model.options.files) if reranks else None

    def read(self, request: EncodeRequest) -> list[Input]:
        if isinstance(request, RerankRequest):
            if not self._head:
                raise InvalidRequest("This model gives embeddings and can't rerank. Use /v1/embeddings.", "model")
            return self._reader.pairs(request)
        if self._head:
            raise InvalidRequest("This model reranks and gives no embeddings. Use /v1/rerank.", "model")
        if request.dimensions is not None and not 1 <= request.dimensions <= self._width:
            raise InvalidRequest(f"dimensions must be from 1 to {self._width} for this model.", "dimensions")
        return self._reader.texts(request)

    def run(self, inputs: Sequence[Input]) -> Rows:
        """One step, which gives the pooled values of each input."""
        rows = np.empty((len(inputs), self._head.width if self._head else self._width), np.float32)
        self._decode(inputs)
        for sequence, row in enumerate(rows):
            pooled = llama_cpp.llama_get_embeddings_seq(self._model.context, sequence)
            if not pooled:
                raise BadModelFile("This model's GGUF gives no pooled output. Use another conversion of it.")
            ctypes.memmove(row.ctypes.data, pooled, row.nbytes)
        return rows

    def result(self, request: EncodeRequest, inputs: Sequence[Input], pooled: Sequence[Rows]) -> Encoded:
        rows = np.stack(pooled)[:, : request.dimensions if isinstance(request, EmbedRequest) else None]
        if not np.isfinite(rows).all():
            raise BadModelFile("The model's output is not a number. Its GGUF may be damaged: download it again.")
        if self._head:
            rows = self._head.logits(rows)
            notices = self._head.notices + truncation_notices(inputs, "documents", self._limit)
        else:
            lengths = np.linalg.norm(rows, axis=1, keepdims=True)
            np.divide(rows, lengths, out=rows, where=lengths > 0)
            notices = truncation_notices(inputs, "input", self._limit)
        return Encoded([array("f", row.tobytes()) for row in rows], sum(len(item.tokens) for item in inputs), notices)

    def _decode(self, inputs: Sequence[Input]) -> None:
        lengths = [len(item.tokens) for item in inputs]
        tokens = np.concatenate([item.tokens for item in inputs], dtype=np.int32)
        positions = np.concatenate([np.arange(length) for length in lengths], dtype=np.int32)
        sequences = np.arange(len(inputs), dtype=np.int32)
        sequence_pointers = np.repeat(sequences * sequences.itemsize, lengths).astype(np.uintp) + sequences.ctypes.data
        ones, outputs = np.ones(len(tokens), np.int32), np.ones(len(tokens), np.int8)

        batch = llama_cpp.llama_batch(n_tokens=len(tokens))
        arrays: dict[str, NDArray[Any]] = {
            "pos": positions,
            "n_seq_id": ones,
            "seq_id": sequence_pointers,
            "logits": outputs,
        }
        if self._segments:
            second = positions >= np.repeat([item.document_start for item in inputs], lengths)
            arrays["embd"] = self._segments.vectors(tokens, second)
        else:
            arrays["token"] = tokens
        for name, values in arrays.items():
            setattr(batch, name, values.ctypes.data_as(type(getattr(batch, name))))

        if memory := llama_cpp.llama_get_memory(self._model.context):  # a decoder keeps the last step's inputs
            llama_cpp.llama_memory_clear(memory, False)
        if status := llama_cpp.llama_decode(self._model.context, batch):
            raise LlamaserveError(f"The engine failed to encode the input (status {status}). See the server's log.")


def _longest_input(model: LoadedModel, header: Header) -> int:
    """Past this the engine aborts, or pools only a part of the input."""
    limits = [model.options.context, llama_cpp.llama_n_ctx_seq(model.context), llama_cpp.llama_n_ubatch(model.context)]
    # RoPE settings can stretch a model, but not one that looks its positions up in a table.
    if model.options.rope == Rope() or "position_embd.weight" in header.tensors:
        limits.append(header.get(".context_length", int) or model.options.context)
    return min(limits)
