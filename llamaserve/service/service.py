"""The one pipeline that every dialect calls."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from llamaserve.chat.format import ChatFormat
from llamaserve.core import wire
from llamaserve.core.errors import InvalidRequest, LlamaserveError, QueueFull
from llamaserve.core.events import Encoded, Event, Finished, Logprobs, Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.jobs import EncodeJob, Output, Prompt
from llamaserve.core.model.card import ModelCard
from llamaserve.core.model.info import ModelKind
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, EmbedRequest, EncodeRequest, TextRequest
from llamaserve.registry.catalog.names import Catalog
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service.admission import Request, admit, find_model, without_surrogates
from llamaserve.service.cards import Cards
from llamaserve.service.event_queue import EventQueue
from llamaserve.service.formats import Formats
from llamaserve.service.jobs import EventMaker, Prompted, make_job
from llamaserve.service.metrics import Metrics
from llamaserve.service.next_turns import NextTurns
from llamaserve.service.pictures import PictureReader, pictures_in, without_pictures
from llamaserve.service.reply import Choice
from llamaserve.service.request_log import RequestRecord, log_request
from llamaserve.service.response_store import ResponseStore
from llamaserve.service.sight import Sight
from llamaserve.service.trim import is_to_be_trimmed, trimmed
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
        self.metrics = Metrics()
        self.responses = ResponseStore(settings.response_store, settings.response_seconds)
        self._sight, self._pictures = Sight(self._store, self._source), PictureReader(settings)
        self._observers = log_request, self.metrics.observe
        self._requests = 0
        self._next_turns = NextTurns(is_busy=lambda: self._requests > 0)
        self._background: list[asyncio.Task[None]] = []
        self._open_pool()

    def _open_pool(self) -> None:
        settings, store, planner = self.settings, self._store, self._planner
        resources = wire.Resources(
            threads=settings.threads,
            ram_cache_bytes=settings.ram_cache,
            disk_cache=settings.cache_dir / "prompts" if settings.disk_cache else None,
            disk_cache_bytes=settings.disk_cache,
        )
        self._pool = Pool(Loader(store, planner, resources))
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
        self._next_turns.close()
        await self._pool.close()

    async def generate(self, request: TextRequest) -> AsyncGenerator[Event, None]:
        """All that can be refused is raised before the first event. Closing the generator cancels the reply."""
        # The work is a task of its own, so a client that reads slowly holds neither the model nor a place in the queue.
        queue = EventQueue(self.settings.max_unread)
        writer = asyncio.create_task(self._generate(request, queue.put))
        try:
            async for event in queue.read(writer):
                yield event
        finally:
            if not writer.cancel() and not writer.cancelled():
                writer.exception()  # marks it as seen

    async def count_tokens(self, request: ChatRequest) -> int:
        with self._recording(runs_model=False) as record:
            async with self._prompted(replace(request, trims=False), record) as prompted:
                return await prompted.model.worker.ask(wire.Count(prompted.rendered.prompts[0]))

    async def prompt_text(self, request: ChatRequest) -> tuple[str, tuple[Notice, ...]]:
        with self._recording(runs_model=False) as record:
            async with self._prompted(request, record) as prompted:
                return prompted.format.format.spell(prompted.rendered), prompted.rendered.notices

    async def tokenize(self, name: str | None, prompt: Prompt) -> list[int]:
        with self._recording(runs_model=False) as record:
            async with self._lease(await self._find(name), record) as model:
                return await model.worker.ask(wire.Tokenize(await asyncio.to_thread(without_surrogates, prompt)))

    async def pieces(self, name: str | None, tokens: Sequence[int]) -> list[bytes]:
        with self._recording(runs_model=False) as record:
            async with self._lease(await self._find(name), record) as model:
                return await model.worker.ask(wire.Detokenize(tokens))

    async def encode(self, request: EncodeRequest) -> Encoded:
        outputs: list[Output] = []
        with self._recording(runs_model=True) as record:
            request, spec = await self._admit(request)
            kind: ModelKind = "embedding" if isinstance(request, EmbedRequest) else "rerank"
            async with self._lease(spec, record, kind) as model:
                began = time.perf_counter()
                await model.worker.run(EncodeJob(request), outputs.append)
            record.encoding_seconds = time.perf_counter() - began
            encoded = outputs[0].encoded
            assert encoded
            notices = (*request.notices, *model.notices, *encoded.notices)
            record.encoded = replace(encoded, model=spec.name, notices=notices)
            return record.encoded

    async def models(self) -> list[ModelCard]:
        catalog = await self._catalog()
        return await self._cards.of(list(catalog.models.values()), catalog.default, _LIST_PATIENCE)

    async def model(self, name: str | None) -> ModelCard:
        (card,) = await self._cards.of([await self._find(name)], (await self._catalog()).default, _CARD_PATIENCE)
        return card

    async def chat_format(self, name: str | None) -> ChatFormat | None:
        """None until the model's files are on disk."""
        spec = await self._find(name)
        files = await asyncio.to_thread(self._store.local_files, spec)
        return (await self._formats.of(spec, files)).format if files else None

    async def load(self, name: str | None, notices: tuple[Notice, ...] = ()) -> None:
        with self._recording(runs_model=False) as record:
            async with self._lease(await self._find(name), record):
                record.load_notices = notices

    async def unload(self, name: str | None) -> None:
        await self._pool.unload((await self._catalog()).find(without_surrogates(name)).name)

    async def _generate(self, request: TextRequest, put: Callable[[Event], None]) -> None:
        def emit(event: Event) -> None:
            put(event)
            if isinstance(event, Finished):
                record.ends.append(event)
            if not isinstance(event, Logprobs):
                reply.add(event)

        reply = Choice()
        with self._recording(runs_model=True) as record:
            async with self._prompted(request, record) as prompted:
                events, job = EventMaker(prompted, emit), make_job(prompted)
                await prompted.model.worker.run(job, events.on_output, events.on_start)
                self._next_turns.expect(job.id, prompted, reply)

    @contextlib.asynccontextmanager
    async def _prompted(self, request: TextRequest, record: RequestRecord) -> AsyncIterator[Prompted]:
        """Takes a request as far as its prompt, and holds its model."""
        request, spec = await self._admit(request)
        record.model, files = spec.name, None
        if any(pictures_in(request)):
            files = await self._sight.files_of(spec)
            request = await self._seen(request, spec, files)
        async with self._lease(spec, record, "chat", files) as model:
            if not files and any(pictures_in(request)):  # it has only now been downloaded
                request = await self._seen(request, spec, model.plan.options.files)
            format = await self._formats.of(spec, model.plan.options.files, model.info)
            if isinstance(request, ChatRequest) and is_to_be_trimmed(request, spec):
                request = await trimmed(request, spec, model, format)
            yield Prompted(request, await format.render(request), spec, model, format)

    async def _seen(self, request: TextRequest, spec: ModelSpec, files: ModelFiles | None) -> TextRequest:
        if files and not files.projector:
            return without_pictures(request, await self._sight.why_not(spec))
        return await self._pictures.read(request)

    @contextlib.contextmanager
    def _recording(self, *, runs_model: bool) -> Iterator[RequestRecord]:
        """Holds a request's place in the queue, and tells the observers how it ended."""
        record = RequestRecord(runs_model)
        self._requests += 1
        try:
            if self._requests > self.settings.max_queue:
                raise QueueFull(
                    f"{self.settings.max_queue} requests are already running or waiting, which is the limit "
                    "(max_queue). Try again shortly, or start the server with a higher LLAMASERVE_MAX_QUEUE."
                )
            yield record
        except BaseException as error:
            record.error = error
            raise
        finally:
            self._requests -= 1
            for observe in self._observers:
                observe(record)
            record.error = None  # its frames hold the record, in a cycle that would keep the request alive

    @contextlib.asynccontextmanager
    async def _lease(
        self, spec: ModelSpec, record: RequestRecord, kind: ModelKind | None = None, files: ModelFiles | None = None
    ) -> AsyncIterator[RunningModel]:
        record.model = spec.name
        async with self._pool.lease(spec, files) as model:
            if kind and (actual := model.info.kind) != kind:
                raise InvalidRequest(
                    f"'{spec.name}' is {_KINDS[actual]}, and this route needs {_KINDS[kind]}.", "model"
                )
            yield model

    async def _admit(self, request: Request) -> tuple[Request, ModelSpec]:
        return await asyncio.to_thread(lambda: admit(request, self._source.current(), self.settings))

    async def _find(self, name: str | None) -> ModelSpec:
        return await asyncio.to_thread(lambda: find_model(name, self._source.current(), self.settings)[0])

    async def _catalog(self) -> Catalog:
        return await asyncio.to_thread(self._source.current)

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
