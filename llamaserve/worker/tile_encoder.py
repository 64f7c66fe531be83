"""Encodes pictures on a thread of its own while steps go on, a tile at a time, and caches the latest embeddings."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachetools import LRUCache

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.pictures import Picture

if TYPE_CHECKING:
    from llamaserve.llama.projector import Chunks, EncodedTile, Projector

_CACHE_BYTES = 128 * 2**20


@dataclass(eq=False)
class TileRequest:
    key: bytes
    picture: Picture
    index: int  # among the picture's chunks
    is_wanted: bool = True  # cleared to cancel it
    result: "EncodedTile | LlamaserveError | None" = None


class TileEncoder:
    def __init__(self, projector: "Projector", on_encoded: Callable[[], None]) -> None:
        self._projector = projector
        self._on_encoded = on_encoded
        self._lock = threading.Lock()  # for the cache and the queue
        self._cache: LRUCache[bytes, EncodedTile] = LRUCache(_CACHE_BYTES, lambda tile: tile.embeddings.nbytes)
        self._queue: deque[TileRequest] = deque()  # the first is being encoded
        self._thread: threading.Thread | None = None
        self._last_chunks: tuple[bytes, Chunks] | None = None  # with their picture's digest

    def submit(self, request: TileRequest) -> None:
        """Sets the request's result from the cache, or else queues it."""
        with self._lock:
            request.result = self._cache.get(request.key)
            if not request.result:
                self._queue.append(request)
                if len(self._queue) == 1:
                    self._thread = threading.Thread(target=self._encode_queued, daemon=True)
                    self._thread.start()

    def close(self) -> None:
        with self._lock:
            for request in self._queue:
                request.is_wanted = False
        if self._thread:
            self._thread.join()

    def _encode_queued(self) -> None:
        """Works off the queue, and then ends: while OpenMP has more threads than cores, the steps' are slow to wake."""
        is_idle = False
        while not is_idle:
            request = self._queue[0]
            try:
                request.result = self._encode(request) if request.is_wanted else None
            except LlamaserveError as error:
                request.result = error
            with self._lock:
                self._queue.popleft()
                is_idle = not self._queue
                if is_idle:
                    self._last_chunks = None
            self._on_encoded()

    def _encode(self, request: TileRequest) -> "EncodedTile | None":
        with self._lock:  # another request may have brought the same picture just before
            if tile := self._cache.get(request.key):
                return tile
        tile = self._projector.encode(self._chunks(request.picture), request.index, lambda: request.is_wanted)
        if tile and tile.embeddings.nbytes <= _CACHE_BYTES:
            with self._lock:
                self._cache[request.key] = tile
        return tile

    def _chunks(self, picture: Picture) -> "Chunks":
        """Decodes a picture and splits it into tiles, once for all of its tiles in a row."""
        from llamaserve.core.pixels import as_rgb, open_picture

        if not self._last_chunks or self._last_chunks[0] != picture.digest:
            image = as_rgb(open_picture(picture.source))
            self._last_chunks = picture.digest, self._projector.cut(image.size, image.tobytes())
        return self._last_chunks[1]
