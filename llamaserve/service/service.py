"""The one pipeline that every dialect calls."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import replace
from typing import Self

from llamaserve.chat.format import ChatFormat
from llamaserve.core import wire
from llamaserve.core.errors import InvalidRequest, LlamaserveError, QueueFull
from llamaserve.core.events import Encoded, Event, Notice
from llamaserve.core.jobs import Prompt
from llamaserve.core.model.card import ModelCard
from llamaserve.core.model.info import ModelInfo, ModelKind
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, EmbedRequest, RerankRequest
from llamaserve.registry.catalog.names import Catalog
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service import request_log
from llamaserve.service.admission import Admitted, Request, admit, without_surrogates
from llamaserve.service.cards import Cards
from llamaserve.service.event_queue import EventQueue
from llamaserve.service.formats import Formats
from llamaserve.service.jobs import JobMaker, TextRequest
from llamaserve.service.relay import Relay
from llamaserve.settings import Settings

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 1
_LIST_PATIENCE = 2  # seconds; the least patient app gives the model list 3
_CARD_PATIENCE = 8
_KINDS = {"chat": "a model that writes text", "embedding": "an embedding model", "rerank": "a rerank model"}


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._store, self._planner = ModelStore(settings.cache_dir), Planner(settings.cache_dir)
        self._source = CatalogSource(settings.catalog, self._store, settings.models)
        for spec in map(self._source.current().find, self._source.extra_names):
            if spec.path:
                check_gguf(spec.path)  # a slip on the command line ends the command
        self._requests = 0
        self._background: list[asyncio.Task[None]] = []
        self._open_pool()

    def _open_pool(self) -> None:
        settings, store, planner = self.settings, self._store, self._planner
        load_message = functools.partial(
            wire.Load,
            threads=settings.threads,
            ram_cache_bytes=settings.ram_cache,
            disk_cache=settings.cache_dir / "prompts" if settings.disk_cache else None,
            disk_cache_bytes=settings.disk_cache,
        )
        self._pool = Pool(Loader(store, planner, load_message))
        self._cards = Cards(store, planner, self._pool)
        self._formats = Formats(planner)

    async def __aenter__(self) -> Self:
        if self._background:  # an app is started again, as by each of its tests, and a closed pool stays closed
            self._open_pool()
        self._background = [asyncio.create_task(self._preload()), asyncio.create_task(self._sweep())]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Unloads every model. A request that still runs or waits gets ShuttingDown."""
        for task in self._background:
            task.cancel()
        await self._pool.close()

    async def generate(self, request: TextRequest) -> AsyncGenerator[Event, None]:
        """All that can be refused is raised before the first event. Closing the generator cancels the reply."""
        # The work is a task of its own, so a client that reads slowly holds neither the model nor a place in the queue.
        events_queue = EventQueue(self.settings.max_unread)
        writer = asyncio.create_task(self._generate(request, events_queue))
        try:
            async for event in events_queue.read(writer):
                yield event
        finally:
            if not writer.cancel() and not writer.cancelled():
                writer.exception()  # marks it as seen

    async def count_tokens(self, request: ChatRequest) -> int:
        async with self._serving(request, request.model, "chat") as (admitted, model):
            maker = await self._job_maker(admitted.spec, model)
            _, (prompt,) = await maker.render(admitted.request, context=None)
            return len(prompt)

    async def tokenize(self, name: str | None, prompt: Prompt) -> list[int]:
        async with self._serving(prompt, name) as (admitted, model):
            return await model.worker.ask(wire.Tokenize(admitted.request))

    async def pieces(self, name: str | None, tokens: Sequence[int]) -> list[bytes]:
        async with self._serving(None, name) as (_, model):
            return await model.worker.ask(wire.Detokenize(tokens))

    async def encode(self, request: EmbedRequest | RerankRequest, notices: tuple[Notice, ...] = ()) -> Encoded:
        """`notices` are the dialect's own, for the reply and the log."""
        kind: ModelKind = "embedding" if isinstance(request, EmbedRequest) else "rerank"
        async with self._serving(request, request.model, kind) as (admitted, model):
            began = time.perf_counter()
            encoded = await model.worker.ask(wire.Encode(admitted.request))
        notices = (*admitted.notices, *notices, *model.notices, *encoded.notices)
        encoded = replace(encoded, model=admitted.spec.name, notices=notices)
        request_log.log_encoded(encoded, time.perf_counter() - began)
        return encoded

    async def models(self) -> list[ModelCard]:
        catalog = await self._catalog()
        return await self._cards.of(list(catalog.models.values()), catalog.default, _LIST_PATIENCE)

    async def model(self, name: str | None) -> ModelCard:
        spec = (await self._admit(None, name)).spec
        (card,) = await self._cards.of([spec], (await self._catalog()).default, _CARD_PATIENCE)
        return card

    async def chat_format(self, name: str | None) -> ChatFormat | None:
        """None until the model's file is on disk."""
        spec = (await self._admit(None, name)).spec
        file = await asyncio.to_thread(self._cards.file, spec)
        return (await self._formats.of(spec, file)).format if file else None

    async def load(self, name: str | None, notices: tuple[Notice, ...] = ()) -> None:
        async with self._serving(None, name) as (admitted, _):
            request_log.log_load(admitted.spec.name, notices)

    async def unload(self, name: str | None) -> None:
        await self._pool.unload((await self._catalog()).find(without_surrogates(name)).name)

    async def _generate(self, request: TextRequest, events_queue: EventQueue) -> None:
        async with self._serving(request, request.model, "chat") as (admitted, model):
            maker = await self._job_maker(admitted.spec, model)
            work = await maker.make(admitted.request, admitted.notices)
            relay = Relay(work, events_queue.put)
            await model.worker.run(work.jobs, relay)
        request_log.log_reply(admitted.spec.name, relay.ends)

    @contextlib.asynccontextmanager
    async def _serving(
        self, request: Request, name: str | None, kind: ModelKind | None = None
    ) -> AsyncIterator[tuple[Admitted[Request], RunningModel]]:
        """Admits a request and holds its model for it."""
        admitted = None
        self._requests += 1
        try:
            if self._requests > self.settings.max_queue:
                raise QueueFull(
                    f"{self.settings.max_queue} requests are already running or waiting, which is the limit "
                    "(max_queue). Try again shortly, or start the server with a higher LLAMASERVE_MAX_QUEUE."
                )
            admitted = await self._admit(request, name)
            async with self._pool.lease(admitted.spec) as model:
                _check_kind(admitted.spec, model.info, kind)
                yield admitted, model
        except BaseException as error:
            request_log.log_failure(admitted.spec.name if admitted else "request", error)
            raise
        finally:
            self._requests -= 1

    async def _admit(self, request: Request, name: str | None) -> Admitted[Request]:
        return await asyncio.to_thread(lambda: admit(request, name, self._source.current(), self.settings))

    async def _catalog(self) -> Catalog:
        return await asyncio.to_thread(self._source.current)

    async def _job_maker(self, spec: ModelSpec, model: RunningModel) -> JobMaker:
        return JobMaker(spec, model, await self._formats.of(spec, model.file, model.info))

    async def _preload(self) -> None:
        for name in self._source.extra_names:
            with contextlib.suppress(LlamaserveError):  # it is in the log, and a request for the model tries again
                await self.load(name)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            try:
                specs = (await self._catalog()).models
            except Exception:  # one bad moment must not end the sweeping
                log.exception("The catalog could not be read")
                continue
            self._pool.sweep(specs)
            self._formats.keep(specs)
            self._cards.keep(specs)


def _check_kind(spec: ModelSpec, info: ModelInfo, wanted: ModelKind | None) -> None:
    if wanted and info.kind != wanted:
        raise InvalidRequest(f"'{spec.name}' is {_KINDS[info.kind]}, and this route needs {_KINDS[wanted]}.", "model")
