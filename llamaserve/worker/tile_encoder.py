"""Encodes pictures on a thread beside the steps, a tile at a time, and keeps the latest."""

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
class TileOrder:
    key: bytes
    picture: Picture
    index: int  # among the picture's chunks
    is_wanted: bool = True
    result: "EncodedTile | LlamaserveError | None" = None


class TileEncoder:
    def __init__(self, projector: "Projector", on_encoded: Callable[[], None]) -> None:
        self._projector = projector
        self._on_encoded = on_encoded
        self._cache: LRUCache[bytes, EncodedTile] = LRUCache(_CACHE_BYTES, lambda tile: tile.embeddings.nbytes)
        self._orders: deque[TileOrder] = deque()  # the first is being encoded
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._last_cut: tuple[bytes, Chunks] | None = None

    def order(self, order: TileOrder) -> None:
        with self._lock:
            order.result = self._cache.get(order.key)
            if not order.result:
                self._orders.append(order)
                if len(self._orders) == 1:
                    self._thread = threading.Thread(target=self._work, daemon=True)
                    self._thread.start()

    def close(self) -> None:
        with self._lock:
            for order in self._orders:
                order.is_wanted = False
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        """Ends when it is idle: while OpenMP has more threads than cores, the steps' own are slow to wake."""
        is_idle = False
        while not is_idle:
            order = self._orders[0]
            try:
                order.result = self._encode(order) if order.is_wanted else None
            except LlamaserveError as error:
                order.result = error
            with self._lock:
                self._orders.popleft()
                if is_idle := not self._orders:
                    self._last_cut = None
            self._on_encoded()

    def _encode(self, order: TileOrder) -> "EncodedTile | None":
        with self._lock:  # another request may have brought the same picture just before
            if tile := self._cache.get(order.key):
                return tile
        tile = self._projector.encode(self._cut(order.picture), order.index, lambda: order.is_wanted)
        if tile and tile.embeddings.nbytes <= _CACHE_BYTES:
            with self._lock:
                self._cache[order.key] = tile
        return tile

    def _cut(self, picture: Picture) -> "Chunks":
        from llamaserve.core.pixels import as_rgb, open_picture

        if not self._last_cut or self._last_cut[0] != picture.digest:
            image = as_rgb(open_picture(picture.source))
            self._last_cut = picture.digest, self._projector.cut(image.size, image.tobytes())
        return self._last_cut[1]
