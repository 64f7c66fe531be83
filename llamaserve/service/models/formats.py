"""Each model's chat format, built once and again after an edit."""

import asyncio
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from llamaserve.chat.format import ChatFormat, RenderedRequest
from llamaserve.core.files import ModelFiles, file_version
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import TextRequest
from llamaserve.registry.planning.planner import Planner
from llamaserve.service.models.task_cache import TaskCache


@dataclass(frozen=True)
class ThreadedFormat:
    format: ChatFormat
    threads: ThreadPoolExecutor  # its own, so that a slow template delays no other model

    async def render(self, request: TextRequest) -> RenderedRequest:
        return await asyncio.wrap_future(self.threads.submit(self.format.prepare, request))


class Formats:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._built: TaskCache[ThreadedFormat] = TaskCache()
        self._describing = ThreadPoolExecutor(2)  # each may run a child process

    async def of(self, spec: ModelSpec, files: ModelFiles, info: ModelInfo | None = None) -> ThreadedFormat:
        async def build() -> ThreadedFormat:
            loop = asyncio.get_running_loop()
            facts = info if info else await loop.run_in_executor(self._describing, self._planner.describe, files)
            threads = ThreadPoolExecutor(2)
            return ThreadedFormat(await loop.run_in_executor(threads, ChatFormat, spec, facts), threads)

        template = file_version(spec.template) if isinstance(spec.template, Path) else None
        return await asyncio.shield(self._built.get(spec.name, (spec, files, template), build))

    def keep(self, names: Container[str]) -> None:
        self._built.keep(names)
