"""Runs a model's chat template off the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from llamaserve.chat.format import ChatFormat, RenderedRequest
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import TextRequest


@dataclass(frozen=True)
class ThreadedFormat:
    """A chat format with two threads of its own, so that a slow template delays no other model."""

    format: ChatFormat
    threads: ThreadPoolExecutor  # they end when this object is collected

    @classmethod
    async def build(cls, spec: ModelSpec, info: ModelInfo) -> Self:
        threads = ThreadPoolExecutor(2)
        return cls(await asyncio.wrap_future(threads.submit(ChatFormat, spec, info)), threads)

    async def render(self, request: TextRequest) -> RenderedRequest:
        return await asyncio.wrap_future(self.threads.submit(self.format.prepare, request))
