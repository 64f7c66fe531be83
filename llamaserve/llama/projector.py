"""The vision projector (mtmd). It says how a picture is laid out in a prompt, and encodes pixels into embeddings."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray

from llamaserve.core.errors import BadModelFile, DoesNotFit, InvalidRequest
from llamaserve.core.machine.ram import free_ram
from llamaserve.core.model.plan import ProjectorPlan
from llamaserve.core.units import format_size
from llamaserve.llama.loading.devices import local_gpus, measure, name_of
from llamaserve.llama.loading.model import Model
from llamaserve.llama.log import listen, start_engine
from llamaserve.llama.log_patterns import raise_if_out_of_memory

_DEFAULT_MAX_ROWS = 1024  # in one tile. The encoder's memory can grow with the square of this.
_LARGE_PICTURE = 2896, 2896
_HIGHEST_MIN_ROWS = 256  # a limit below this may be below the model's own least, which the engine refuses
_NODES_BETWEEN_CHECKS = 32


@dataclass(frozen=True)
class Tile:
    """The size of one image chunk. A picture has one or more, with text between them."""

    rows: int
    positions: int


@dataclass(frozen=True)
class EncodedTile:
    embeddings: NDArray[np.float32]
    offsets: NDArray[np.int32]  # each row's position in each of M-RoPE's four planes, were the tile at 0
    moves: NDArray[np.int32]  # 1 where that position moves with the tile's own

    def positions(self, start: int, rows: slice) -> NDArray[np.int32]:
        """Returns the positions of these rows, in the batch's layout, for a tile that begins at `start`."""
        return np.ascontiguousarray(self.offsets[:, rows] + start * self.moves[:, rows])


class Chunks:
    """One picture as mtmd splits it into text tokens and tiles. Without pixels it can be measured, but not encoded."""

    def __init__(self, context: Any, size: tuple[int, int], rgb: bytes | None) -> None:
        chunks: Any = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks)
        pixels: Any = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        bitmap: Any = mtmd.mtmd_bitmap_init(*size, pixels)
        parts: Any = ctypes.pointer(ctypes.pointer(mtmd.mtmd_input_part(bitmap=bitmap)))
        failed = mtmd.mtmd_tokenize_from_parts(context, chunks, parts, 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise InvalidRequest(f"This model can't take a picture of {size[0]} x {size[1]} pixels. Send another size.")
        self.pointers: list[Any] = [
            mtmd.mtmd_input_chunks_get(chunks, index) for index in range(mtmd.mtmd_input_chunks_size(chunks))
        ]

    def __iter__(self) -> Iterator[list[int] | Tile]:
        for chunk in self.pointers:
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count: Any = ctypes.pointer(ctypes.c_size_t())
                ids: Any = mtmd.mtmd_input_chunk_get_tokens_text(chunk, count)
                yield ids[: count.contents.value]
            else:
                yield Tile(mtmd.mtmd_input_chunk_get_n_tokens(chunk), mtmd.mtmd_input_chunk_get_n_pos(chunk))


class Projector:
    """Any thread may `cut`, and one at a time may `encode`."""

    def __init__(self, plan: ProjectorPlan, model: Model, threads: int, max_batch: int) -> None:
        self._path, self._model, self._threads = plan.files.path, model, threads
        self._width: int = llama_cpp.llama_model_n_embd_inp(model)
        self._is_wanted: Callable[[], bool] = lambda: True
        self._nodes = 0
        self._on_node = llama_cpp.ggml_backend_sched_eval_callback(self._eval_callback)
        mtmd.mtmd_log_set(start_engine().callback, ctypes.c_void_p())

        device = _choose_device(plan)
        self.limit = plan.image_tokens  # the most rows in a tile
        self._context = self._open(device)
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(self._context, None)
        self._check_markers()
        # Only the loaded projector tells whether it needs a lower limit, and it takes one only as it loads.
        max_rows = plan.image_tokens or _DEFAULT_MAX_ROWS
        if not self.is_causal:
            max_rows = min(max_rows, max_batch)
        rows = max(chunk.rows for chunk in self.cut(_LARGE_PICTURE) if isinstance(chunk, Tile))
        if max_rows != self.limit and rows > max_rows:
            self.close()
            self.limit = max_rows
            self._context = self._open(device)

    def cut(self, size: tuple[int, int], rgb: bytes | None = None) -> Chunks:
        return Chunks(self._context, size, rgb)

    def encode(self, chunks: Chunks, index: int, is_wanted: Callable[[], bool]) -> EncodedTile | None:
        """Encodes one tile. It gives up and returns None as soon as `is_wanted` turns False."""
        chunk, self._is_wanted = chunks.pointers[index], is_wanted
        failed = mtmd.mtmd_encode_chunk(self._context, chunk)
        if not is_wanted():
            return None
        if failed:
            raise DoesNotFit(
                "The projector could not encode a picture, most likely for lack of memory. "
                "Lower `image_tokens` or `context` in the catalog."
            )
        rows = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
        output: Any = mtmd.mtmd_get_output_embd(self._context)
        at_zero, at_one = (_positions(chunk, start, rows) for start in (0, 1))
        return EncodedTile(np.ctypeslib.as_array(output, (rows, self._width)).copy(), at_zero, at_one - at_zero)

    def close(self) -> None:
        mtmd.mtmd_free(self._context)

    def _open(self, device: int | None) -> Any:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device, params.n_threads = device is not None, device, self._threads
        params.print_timings = params.warmup = False
        params.cb_eval = self._on_node
        if self.limit:
            params.image_max_tokens = self.limit
            params.image_min_tokens = 1 if self.limit < _HIGHEST_MIN_ROWS else -1
        with listen() as log:
            context = mtmd.mtmd_init_from_file(os.fsencode(self._path), self._model, params)
        if not context:
            raise_if_out_of_memory(log, "projector")
            raise self._unusable_error(log.reason)
        return context

    def _check_markers(self) -> None:
        """Raises if the model lacks a picture's markers. The engine would write -1 for one, and fail the step."""
        if any(isinstance(chunk, list) and min(chunk, default=0) < 0 for chunk in self.cut(_LARGE_PICTURE)):
            self.close()
            raise self._unusable_error("the model lacks the markers that it puts around a picture")

    def _unusable_error(self, reason: str) -> BadModelFile:
        return BadModelFile(
            f"The engine can't use the projector {self._path} with this model ({reason}). "
            "Name the model's own with `projector:` in its catalog entry, or download it again."
        )

    def _eval_callback(self, _tensor: object, asks: bool, _data: object) -> bool:
        """Answers the engine, which asks of each graph node whether to pause after it, and then whether to go on."""
        if not asks:
            return self._is_wanted()
        self._nodes += 1
        return self._nodes % _NODES_BETWEEN_CHECKS == 0


def _choose_device(plan: ProjectorPlan) -> int | None:
    """Returns the planned GPU if other programs have left it enough memory, or else None for the CPU."""
    for device in local_gpus() if plan.device else ():
        if name_of(device) == plan.device and measure(device).free >= plan.bytes:
            return device
    free = free_ram()
    if free < plan.files.size:
        raise DoesNotFit(
            f"The projector needs {format_size(plan.files.size)} of RAM, and {format_size(free)} is free. "
            "Close other programs, or lower `context` in the catalog."
        )
    return None


def _positions(chunk: Any, start: Any, rows: int) -> NDArray[np.int32]:
    """Returns the four M-RoPE positions of each row of a tile that begins at `start`."""
    image: Any = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
    places = (mtmd.mtmd_image_tokens_get_decoder_pos(image, start, row) for row in range(rows))
    return np.array([(place.t, place.y, place.x, place.z) for place in places], np.int32).T
