"""The downloads that a server runs. Callers who want the same model share one."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from llamaserve.core.errors import DownloadStopped, LlamaserveError, ShuttingDown
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.wire import ByteFraction
from llamaserve.registry.child import ChildLimiter
from llamaserve.registry.downloads.store import ModelStore, OnProgress

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.25  # both were chosen by hand
_SECONDS_TO_STOP = 5

Fetch = Callable[[ModelSpec, OnProgress], ModelFiles]


@dataclass(eq=False)
class Download:
    spec: ModelSpec
    stage: Literal["downloading", "converting"] | None = None  # None while it only checks what is on disk
    fraction: float = 0
    total: int = 0  # bytes, once they are known
    waiters: int = 0
    outlives_waiters: bool = False  # set once a request needs the model
    stopped: LlamaserveError | None = None  # what its waiters get, once it was told to stop
    task: asyncio.Task[ModelFiles] = field(init=False)

    def report(self, stage: Literal["downloading", "converting"], fraction: float) -> None:
        """Records progress, and logs each tenth. It runs on the download's thread, and ends a stopped download."""
        if self.stopped:
            raise DownloadStopped(self.stopped.message)
        if (stage, int(fraction * 10)) != (self.stage, int(self.fraction * 10)):
            log.info("%s %s: %d%%", stage.capitalize(), self.spec.name, int(fraction * 10) * 10)
        self.stage, self.fraction = stage, float(fraction)
        self.total = fraction.total if isinstance(fraction, ByteFraction) else self.total

    def stop(self, why: str) -> None:
        if not (self.stopped or self.task.done()):
            message = f"The download of {self.spec.name} was stopped, {why}. It goes on from there the next time."
            self.stopped = DownloadStopped(message)
            log.info("%s", message)


class Downloads:
    def __init__(self, store: ModelStore, children: ChildLimiter) -> None:
        self._store = store
        self._running: dict[str, Download] = {}
        self._children = children
        self._closed = False

    def running_for(self, spec: ModelSpec) -> Download | None:
        return self._running.get(_download_key(spec))

    async def fetch(self, spec: ModelSpec, *, for_pictures: bool = False) -> ModelFiles:
        """Returns the files for a request. The download goes on if the client gives up, as most do after a minute."""
        work = self._store.fetch_projector if for_pictures else self._store.fetch
        async with aclosing(self._join_or_start(spec, work, outlives_waiters=True)) as updates:
            async for download in updates:
                last = download
        return last.task.result()

    def pull(self, spec: ModelSpec) -> AsyncGenerator[Download, None]:
        """Yields a few times a second until the model is whole. The last caller to leave stops the download."""
        return self._join_or_start(spec, self._store.pull, outlives_waiters=False)

    async def stop(self, spec: ModelSpec) -> None:
        if download := self.running_for(spec):
            download.stop("on request")
            await asyncio.wait([download.task], timeout=_SECONDS_TO_STOP)

    async def close(self) -> None:
        self._closed = True
        for download in self._running.values():
            download.stopped = ShuttingDown()
        if self._running:
            await asyncio.wait([download.task for download in self._running.values()], timeout=_SECONDS_TO_STOP)

    async def _join_or_start(
        self, spec: ModelSpec, work: Fetch, *, outlives_waiters: bool
    ) -> AsyncGenerator[Download, None]:
        """Yields the repo's download as it progresses, until one that fetches this entry's files has finished."""
        while not self._closed:
            download = self.running_for(spec) or self._start(spec, work)
            # Another entry for this repo may need other files, and one that is stopping must end first.
            fetches_our_files = _wanted_files(download.spec) == _wanted_files(spec) and not download.stopped
            was_stopped = bool(download.stopped)
            download.waiters += 1
            download.outlives_waiters |= outlives_waiters
            try:
                while not download.task.done():
                    await asyncio.wait([download.task], timeout=_PROGRESS_SECONDS)
                    if download.stopped and not was_stopped:
                        raise download.stopped
                    yield download
                if fetches_our_files:
                    download.task.result()
                    return
            finally:
                download.waiters -= 1
                if not (download.waiters or download.outlives_waiters):
                    download.stop("since nobody waits for it")
        raise ShuttingDown

    def _start(self, spec: ModelSpec, work: Fetch) -> Download:
        async def run() -> ModelFiles:
            try:
                return await self._children.run("download", lambda: work(spec, download.report))
            except LlamaserveError as error:
                if not (download.waiters or download.stopped):
                    log.error("%s: %s", spec.name, error.message)
                raise
            finally:
                del self._running[_download_key(spec)]

        download = self._running[_download_key(spec)] = Download(spec)
        download.task = asyncio.create_task(run())
        download.task.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
        return download


def _download_key(spec: ModelSpec) -> str:
    return spec.hf or spec.name


def _wanted_files(spec: ModelSpec) -> tuple[object, ...]:
    return spec.path, spec.projector, spec.draft, spec.speculation, [adapter.source for adapter in spec.adapters]
