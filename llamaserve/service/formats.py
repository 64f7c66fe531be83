"""Each model's chat format, built once and again after an edit."""

import asyncio
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from llamaserve.chat.format import ChatFormat
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.pooled_model import FileVersion
from llamaserve.registry.threads import Threads
from llamaserve.service.task_cache import TaskCache


@dataclass(frozen=True)
class Rendering:
    format: ChatFormat
    threads: Threads  # its own, so that a slow template delays no other model


class Formats:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._built: TaskCache[Rendering] = TaskCache()
        self._describing = Threads(2)  # each may run a child process

    async def of(self, spec: ModelSpec, file: FileVersion, info: ModelInfo | None = None) -> Rendering:
        async def build() -> Rendering:
            facts = info or await self._describing.run(self._planner.describe, file.path)
            threads = Threads(2)
            return Rendering(await threads.run(ChatFormat, spec, facts), threads)

        template = FileVersion.of(spec.template) if isinstance(spec.template, Path) else None
        return await asyncio.shield(self._built.get(spec.name, (spec, file, template), build))

    def keep(self, names: Container[str]) -> None:
        self._built.keep(names)
