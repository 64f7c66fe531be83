"""The sizes of models that are not downloaded yet."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from cachetools import TTLCache, cached

from llamaserve.core.errors import WorkerDied
from llamaserve.registry.child import run_in_child

_KEPT_SECONDS = 600  # a lack of an answer too, so that a machine without a network is not slow each time
_CHILD_SECONDS = 20
_ASKING = ThreadPoolExecutor(2)


async def size_on_the_hub(hf: str) -> int | None:
    return await asyncio.wrap_future(_ASKING.submit(_ask, hf))


@cached(TTLCache(1024, _KEPT_SECONDS), lock=Lock())
def _ask(hf: str) -> int | None:
    try:
        size: int | None = run_in_child("llamaserve.registry.downloads.sizes:weights_size", hf, timeout=_CHILD_SECONDS)
    except WorkerDied:
        return None
    return size
