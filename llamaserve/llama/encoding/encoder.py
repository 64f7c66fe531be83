"""Embeddings and rerank scores: many inputs to a step, one pooled row each."""

import ctypes
from array import array
from collections.abc import Sequence

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from llamaserve.core.errors import BadModelFile, InvalidRequest, LlamaserveError
from llamaserve.core.events import Encoded
from llamaserve.core.model.spec import Rope
from llamaserve.core.requests import EmbedRequest, EncodeRequest, RerankRequest
from llamaserve.llama.adapters import Adapters
from llamaserve.llama.batch import Batch
from llamaserve.llama.encoding.inputs import InputReader, Window, length_notices
from llamaserve.llama.encoding.rerank import RerankHead, open_segments
from llamaserve.llama.loading.header import Header, read_header
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.scheduler.backend import Span

Rows = NDArray[np.float32]

# Attention is computed over a whole step and then masked, so on a CPU a larger step costs more for each token.
# Both sizes are in tokens, and were chosen by hand.
CPU_STEP = 256
DEVICE_STEP = 2048


class Encoder:
    """Runs an embedding or rerank model: `read` tokenizes, `run` takes one step, and `result` joins the rows."""

    def __init__(self, model: LoadedModel) -> None:
        header = read_header(model.options.files)
        reranks = model.options.kind == "rerank"
        self._model = model  # its pointers are freed with it
        self.adapters = Adapters(model)
        self._limit = _longest_input(model, header)
        self._batch = Batch(self._limit)
        self.step_tokens = min(self._limit, DEVICE_STEP if model.options.gpu_layers else CPU_STEP)
        self.step_windows: int = llama_cpp.llama_n_seq_max(model.context)
        pools_last = llama_cpp.llama_pooling_type(model.context) == llama_cpp.LLAMA_POOLING_TYPE_LAST
        self._reader = InputReader(model.model, header, self._limit, pools_last=pools_last)
        self._width: int = llama_cpp.llama_model_n_embd_out(model.model)
        self._head = RerankHead(model.model, header) if reranks else None
        self._segments = open_segments(model.model, model.options.files) if reranks else None

    def read(self, request: EncodeRequest) -> list[Window]:
        if isinstance(request, RerankRequest):
            if not self._head:
                raise InvalidRequest("This model gives embeddings and can't rerank. Use /v1/embeddings.", "model")
            return self._reader.pairs(request)
        if self._head:
            raise InvalidRequest("This model reranks and gives no embeddings. Use /v1/rerank.", "model")
        if request.dimensions is not None and not 1 <= request.dimensions <= self._width:
            raise InvalidRequest(f"dimensions must be from 1 to {self._width} for this model.", "dimensions")
        return self._reader.texts(request)

    def run(self, windows: Sequence[Window]) -> Rows:
        """Runs one step, and returns the pooled values of each window."""
        rows = np.empty((len(windows), self._head.width if self._head else self._width), np.float32)
        self._decode(windows)
        for sequence, row in enumerate(rows):
            pooled = llama_cpp.llama_get_embeddings_seq(self._model.context, sequence)
            if not pooled:
                raise BadModelFile("This model's GGUF gives no pooled output. Use another conversion of it.")
            ctypes.memmove(row.ctypes.data, pooled, row.nbytes)
        return rows

    def result(self, request: EncodeRequest, windows: Sequence[Window], pooled: Sequence[Rows]) -> Encoded:
        """Returns one row for each input: its best window's score, or its windows' mean, weighted by their tokens."""
        rows = np.stack(pooled)
        if not np.isfinite(rows).all():
            raise BadModelFile("The model's output is not a number. Its GGUF may be damaged: download it again.")
        _, first_windows = np.unique([window.index for window in windows], return_index=True)
        if self._head:
            rows = np.maximum.reduceat(self._head.logits(rows), first_windows)
            notices = length_notices(windows, "documents", self._limit, "the best one's score")
        else:
            assert isinstance(request, EmbedRequest)
            weights = np.array([[window.weight] for window in windows], np.float32)
            sums = np.add.reduceat(_normalize(rows) * weights, first_windows)
            rows = _normalize(sums[:, : request.dimensions])
            notices = length_notices(windows, "input", self._limit, "the mean of their vectors")
        tokens = sum(len(window.tokens) for window in windows)
        return Encoded([array("f", row.tobytes()) for row in rows], tokens, notices)

    def _decode(self, windows: Sequence[Window]) -> None:
        """Runs the windows as one batch, each as a sequence of its own."""
        self._batch.fill([Span(index, 0, list(each.tokens), len(each.tokens)) for index, each in enumerate(windows)])
        batch = self._batch.struct
        if self._segments:
            tokens = np.concatenate([window.tokens for window in windows], dtype=np.int32)
            in_document = np.concatenate([np.arange(len(each.tokens)) >= each.document_start for each in windows])
            vectors = self._segments.vectors(tokens, in_document)  # the batch only points to them
            batch = self._batch.with_embeddings(vectors)
        if memory := llama_cpp.llama_get_memory(self._model.context):  # a decoder keeps the last step's inputs
            llama_cpp.llama_memory_clear(memory, False)
        if status := llama_cpp.llama_decode(self._model.context, batch):
            raise LlamaserveError(f"The engine failed to encode the input (status {status}). See the server's log.")


def _normalize(rows: Rows) -> Rows:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(lengths > 0, lengths, 1), np.float32)


def _longest_input(model: LoadedModel, header: Header) -> int:
    """Returns the most tokens of one window. Past that the engine aborts, or pools only a part of the input."""
    limits = [model.options.context, llama_cpp.llama_n_ctx_seq(model.context), llama_cpp.llama_n_ubatch(model.context)]
    # RoPE settings can stretch a model, but not one that looks its positions up in a table.
    if model.options.rope == Rope() or "position_embd.weight" in header.tensors:
        limits.append(header.get(".context_length", int) or model.options.context)
    return min(limits)
