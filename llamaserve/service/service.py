"""The one pipeline that every dialect calls."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from llamaserve.chat.format import ChatFormat
from llamaserve.core import wire
from llamaserve.core.errors import InvalidRequest, LlamaserveError, QueueFull, TooManyFiles, is_out_of_files
from llamaserve.core.events import Encoded, Event, Finished, Logprobs, Notice
from llamaserve.core.jobs import EncodeJob, Output, Prompt
from llamaserve.core.model.info import ModelKind
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, EmbedRequest, EncodeRequest, LoadHints, TextRequest
from llamaserve.registry.catalog.names import Catalog
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.downloads import Downloads
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service.adapters import scaled_adapters
from llamaserve.service.admission import Request, admit, find_model, unmet_context, without_surrogates
from llamaserve.service.event_queue import EventQueue
from llamaserve.service.jobs import EventMaker, Prompted, make_job
from llamaserve.service.metrics import Metrics
from llamaserve.service.models.card import ModelCard
from llamaserve.service.models.cards import Cards
from llamaserve.service.models.formats import Formats
from llamaserve.service.models.library import Library
from llamaserve.service.models.overviews import Overviews
from llamaserve.service.models.sight import Sight
from llamaserve.service.next_turns import NextTurns
from llamaserve.service.pictures import PictureReader, pictures_in, without_pictures
from llamaserve.service.prefixes import prefix_for
from llamaserve.service.reply import Choice
from llamaserve.service.request_log import RequestRecord, log_request
from llamaserve.service.response_store import ResponseStore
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
        self._store, self._planner = ModelStore(settings.cache_dir), Planner(settings.cache_dir, settings.ram_cache)
        self._source = CatalogSource(settings.catalog, self._store, settings.models, settings.overrides)
        for spec in map(self._source.current().find, self._source.extra_names):
            if spec.path:
                check_gguf(spec.path)  # a slip on the command line ends the command
        self.metrics = Metrics()
        self.responses = ResponseStore(settings.response_store, settings.response_seconds)
        self._pictures = PictureReader(settings)
        self._observers = log_request, self.metrics.observe
        self._requests = 0
        self._next_turns = NextTurns(is_busy=lambda: self._requests > 0)
        self._background: list[asyncio.Task[None]] = []
        self._open_pool()

    def _open_pool(self) -> None:
        settings, store, planner = self.settings, self._store, self._planner
        resources = wire.Resources(
            threads=settings.threads,
            disk_cache=settings.cache_dir / "prompts" if settings.disk_cache else None,
            disk_cache_bytes=settings.disk_cache,
            stall_seconds=settings.stall_seconds,
        )
        self._pool = Pool(Loader(store, planner, resources))
        self.downloads = Downloads(store)
        self.library = Library(self._source, store, self.downloads, self._pool)
        self._sight = Sight(store, self._source, self.downloads)
        # Apart, so that one model's card waits behind no list.
        self._listed_cards = Cards(store, planner, self._pool, self.downloads, _LIST_PATIENCE)
        self._single_cards = Cards(store, planner, self._pool, self.downloads, _CARD_PATIENCE)
        self._formats = Formats(planner)
        self.overviews = Overviews(store, planner, self._pool, self._formats)

    async def __aenter__(self) -> Self:
        log.info("The catalog is %s", self._source.path)
        self._source.log_lint_warnings()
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
        self._listed_cards.close()
        await asyncio.gather(self._pool.close(), self.downloads.close())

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
                return prompted.format.format.prompt_text(prompted.rendered), prompted.rendered.notices

    async def tokenize(self, name: str | None, prompt: Prompt, most: int | None = None) -> Sequence[int]:
        return await self._ask(name, wire.Tokenize(await asyncio.to_thread(without_surrogates, prompt), most))

    async def pieces(self, name: str | None, tokens: Iterable[int]) -> dict[int, bytes]:
        distinct = list(dict.fromkeys(tokens))
        return dict(zip(distinct, await self._ask(name, wire.Detokenize(distinct)), strict=True))

    async def encode(self, request: EncodeRequest) -> Encoded:
        outputs: list[Output] = []
        with self._recording(runs_model=True) as record:
            request, loadable = await self._admit(request, record)
            spec = loadable.spec
            request = replace(request, truncate=spec.truncate) if request.truncate is None else request
            async with self._pool.lease(loadable, request.hints) as model:
                _check_kind(spec, model, "embedding" if isinstance(request, EmbedRequest) else "rerank")
                if isinstance(request, EmbedRequest):
                    request = replace(request, prefix=prefix_for(request.input_type, spec, model.info))
                began = time.perf_counter()
                await model.worker.run(EncodeJob(request, scaled_adapters(loadable)), outputs.append)
            self._pool.replied(loadable)
            record.encoding_seconds = time.perf_counter() - began
            encoded = outputs[0].encoded
            assert encoded
            unmet = unmet_context(request.hints.context, spec, model)
            notices = (*request.notices, *unmet, *model.notices, *encoded.notices)
            record.encoded = replace(encoded, model=spec.name, notices=notices)
            return record.encoded

    async def models(self) -> list[ModelCard]:
        catalog = await self._catalog()
        return await self._listed_cards.of(list(catalog.models.values()), catalog.default)

    async def model(self, name: str | None) -> ModelCard:
        (card,) = await self._single_cards.of([await self._find(name)], (await self._catalog()).default)
        return card

    async def chat_format(self, name: str | None) -> ChatFormat | None:
        """None until the model's files are on disk."""
        spec = await self._find(name)
        files = await asyncio.to_thread(self._store.local_files, spec)
        return (await self._formats.of(spec, files)).format if files else None

    async def load(
        self, name: str | None, notices: tuple[Notice, ...] = (), hints: LoadHints | None = None
    ) -> tuple[Notice, ...]:
        """Returns the notices, with its own."""
        with self._recording(runs_model=False) as record:
            loadable = await self._loadable(name, record)
            async with self._pool.lease(loadable, hints) as model:
                record.load_notices = (*notices, *unmet_context(hints.context if hints else None, loadable.spec, model))
            return record.load_notices

    async def unload(self, name: str | None) -> None:
        await self.library.unload((await self._catalog()).find(without_surrogates(name)))

    async def _ask(self, name: str | None, question: wire.Question[wire.Result]) -> wire.Result:
        with self._recording(runs_model=False) as record:
            async with self._pool.lease(await self._loadable(name, record)) as model:
                return await model.worker.ask(question)

    async def _generate(self, request: TextRequest, put: Callable[[Event], None]) -> None:
        def emit(event: Event) -> None:
            put(event)
            if isinstance(event, Finished):
                record.ends.append(event)
            if request.choices == 1 and not isinstance(event, Logprobs):
                reply.add(event)

        reply = Choice()
        with self._recording(runs_model=True) as record:
            async with self._prompted(request, record) as prompted:
                events, job = EventMaker(prompted, emit), make_job(prompted)
                await prompted.model.worker.run(job, events.on_output, events.on_start)
                self._pool.replied(prompted.loadable)
                self._next_turns.expect(job.id, prompted, reply)

    @contextlib.asynccontextmanager
    async def _prompted(self, request: TextRequest, record: RequestRecord) -> AsyncIterator[Prompted]:
        """Takes a request as far as its prompt, and holds its model."""
        request, loadable = await self._admit(request, record)
        spec = loadable.spec
        if any(pictures_in(request)):
            request, loadable = await self._seen(request, loadable)
        async with self._pool.lease(loadable, request.hints) as model:
            _check_kind(spec, model, "chat")
            if unmet := unmet_context(request.hints.context, spec, model):
                request = replace(request, notices=(*request.notices, *unmet))
            format = await self._formats.of(spec, loadable.files, model.info)
            if isinstance(request, ChatRequest) and is_to_be_trimmed(request, spec):
                request = await trimmed(request, spec, model, format)
            yield Prompted(request, await format.render(request), loadable, model, format)

    async def _seen(self, request: TextRequest, loadable: Loadable) -> tuple[TextRequest, Loadable]:
        if not (loadable := await self._sight.with_projector(loadable)).files.projector:
            return without_pictures(request, await self._sight.why_not(loadable.spec)), loadable
        return await self._pictures.read(request), loadable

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

    async def _admit(self, request: Request, record: RequestRecord) -> tuple[Request, Loadable]:
        def read() -> tuple[Request, ModelSpec, Loadable | None]:
            admitted, spec = admit(request, self._source.current(), self.settings)
            return admitted, spec, self.library.on_disk(spec)

        admitted, spec, found = await asyncio.to_thread(read)
        record.model = spec.name
        if not found and not isinstance(admitted, EncodeRequest) and any(pictures_in(admitted)):
            await self._pictures.read(admitted)  # a bad one must not wait for a download
        return admitted, await self.library.ready(spec, found)

    async def _loadable(self, name: str | None, record: RequestRecord) -> Loadable:
        spec = await self._find(name)
        record.model = spec.name
        return await self.library.ready(spec, await asyncio.to_thread(self.library.on_disk, spec))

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
                await self._pool.sweep(self.library.look_up)
                specs = (await self._catalog()).models
            except Exception as error:  # one bad moment must not end the sweeping
                if not (isinstance(error, TooManyFiles) or is_out_of_files(error)):
                    log.exception("The catalog could not be read")
                continue
            for cache in (self._formats, self._listed_cards, self._single_cards):
                cache.keep(specs)


def _check_kind(spec: ModelSpec, model: RunningModel, kind: ModelKind) -> None:
    actual = model.info.kind
    if actual == kind:
        return
    message = f"'{spec.name}' is {_KINDS[actual]}, and this route needs {_KINDS[kind]}."
    if (actual, kind) == ("chat", "embedding"):
        message += (
            " If it is one whose GGUF does not say so, add `pooling: last`, `mean` or `cls` to its catalog entry."
        )
    raise InvalidRequest(message, "model")
