"""The one pipeline that every dialect calls."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self, cast

from llamaserve.core import wire
from llamaserve.core.errors import InvalidRequest, LlamaserveError, QueueFull
from llamaserve.core.events import Encoded, Event, Logprobs, Notice, ReasoningDelta
from llamaserve.core.jobs import EncodeJob, Output, Prompt
from llamaserve.core.model.info import ModelKind
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, EmbedRequest, EncodeRequest, LoadHints, TextRequest
from llamaserve.documents.reader import DocumentReader
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service.admission import Request, admit, unmet_context, without_surrogates
from llamaserve.service.attachments import AttachmentReader
from llamaserve.service.conversations.longer_context import longer_context
from llamaserve.service.conversations.next_turns import NextTurns
from llamaserve.service.conversations.omitted_reasoning import OmittedReasoning
from llamaserve.service.conversations.rereads import MUCH, Comparison, Outline, Rereads
from llamaserve.service.conversations.trim import trim_request
from llamaserve.service.jobs import EventMaker, Prompted, make_job, prefix_for, scaled_adapters
from llamaserve.service.metrics import Metrics
from llamaserve.service.models.models import Models
from llamaserve.service.pictures import PictureReader, pictures_in, without_pictures
from llamaserve.service.progress import RequestProgress
from llamaserve.service.reply import EventQueue
from llamaserve.service.request_log import LoggedWarnings, RequestRecord, log_request
from llamaserve.service.response_store import ResponseStore
from llamaserve.settings import Settings

log = logging.getLogger(__name__)

_KINDS = {"chat": "a model that writes text", "embedding": "an embedding model", "rerank": "a rerank model"}


class Service:
    """Generates, encodes and tokenizes. Use it as an async context manager, which may be entered more than once."""

    def __init__(self, settings: Settings) -> None:
        """Reads the catalog, so that a mistake in it or on the command line is raised before the server starts."""
        self.settings = settings
        self._store = ModelStore(settings.cache_dir)
        self._catalog = CatalogSource(settings.catalog, self._store, settings.models, settings.overrides)
        for spec in map(self._catalog.current().find, self._catalog.extra_names):
            if spec.path:
                check_gguf(spec.path)
        self.metrics = Metrics()
        self.responses = ResponseStore(settings.response_store, settings.response_seconds)
        self.pictures = PictureReader(settings)
        self.documents = DocumentReader(lambda work: self.models.children.run("document", work))
        self._requests: list[RequestRecord] = []  # running or waiting
        self._next_turns = NextTurns(is_busy=lambda: bool(self._requests))
        self._omitted_reasoning = OmittedReasoning()
        self._rereads = Rereads()
        self._logged_warnings = LoggedWarnings()

    @cached_property
    def models(self) -> Models:
        """Each start assigns this. It is made here only for an app that gets no lifespan, as a mounted one does."""
        return Models(self.settings, self._catalog, self._store)

    async def __aenter__(self) -> Self:
        log.info("The catalog is %s", self._catalog.path)
        self._catalog.log_lint_warnings()
        self.models = Models(self.settings, self._catalog, self._store)
        self._preloading = asyncio.create_task(self._preload())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Unloads every model. A request that still runs or waits gets ShuttingDown."""
        self._preloading.cancel()
        self._next_turns.close()
        self.pictures.close()
        await self.models.close()

    def running_requests(self, model: str) -> list[RequestProgress]:
        """Returns how far each of a model's requests for text has come, the oldest first."""
        return [record.progress for record in self._requests if record.progress and record.model == model]

    async def generate(self, request: TextRequest) -> AsyncGenerator[Event, None]:
        """Yields a reply's events. Refusals are raised before the first. Closing the generator cancels the reply."""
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
        """Returns the length of the request's whole prompt, with no turn trimmed."""
        with self._track_request(runs_model=False) as record:
            async with self._render(replace(request, trims=False), record) as prompted:
                return await prompted.model.worker.ask(wire.Count(prompted.rendered.prompts[0]))

    async def prompt_text(self, request: ChatRequest) -> tuple[str, tuple[Notice, ...]]:
        """Returns the text that the template renders for the request, and the warnings from rendering it."""
        with self._track_request(runs_model=False) as record:
            async with self._render(request, record) as prompted:
                return prompted.format.format.prompt_text(prompted.rendered), prompted.rendered.notices

    async def tokenize(self, name: str | None, prompt: Prompt, most: int | None = None) -> Sequence[int]:
        return await self._ask_worker(name, wire.Tokenize(await asyncio.to_thread(without_surrogates, prompt), most))

    async def detokenize(self, name: str | None, tokens: Iterable[int]) -> dict[int, bytes]:
        """Returns the bytes of each distinct token."""
        distinct = list(dict.fromkeys(tokens))
        return dict(zip(distinct, await self._ask_worker(name, wire.Detokenize(distinct)), strict=True))

    async def encode(self, request: EncodeRequest) -> Encoded:
        """Embeds or reranks the request's texts."""
        outputs: list[Output] = []
        with self._track_request(runs_model=True) as record:
            request, loadable = await self._admit(request, record)
            spec = loadable.spec
            if request.truncate is None:
                request = replace(request, truncate=spec.truncate)
            async with self.models.pool.lease(loadable, request.hints) as model:
                _check_kind(spec, model, "embedding" if isinstance(request, EmbedRequest) else "rerank")
                if isinstance(request, EmbedRequest):
                    request = replace(request, prefix=prefix_for(request.input_type, spec, model.info))
                began = time.perf_counter()
                await model.worker.run(EncodeJob(request, scaled_adapters(loadable)), outputs.append)
            self.models.pool.replied(loadable)
            record.encoding_seconds = time.perf_counter() - began
            encoded = outputs[0].encoded
            assert encoded
            unmet = unmet_context(request.hints, spec, model)
            notices = (*request.notices, *unmet, *model.notices, *encoded.notices)
            record.encoded = replace(encoded, model=spec.name, notices=notices)
            return record.encoded

    async def load(
        self, name: str | None, notices: tuple[Notice, ...] = (), hints: LoadHints | None = None
    ) -> tuple[Notice, ...]:
        """Loads a model. Returns the caller's `notices`, and a warning if the context in `hints` was not met."""
        with self._track_request(runs_model=False) as record:
            loadable = await self._find_files(name, record)
            async with self.models.pool.lease(loadable, hints) as model:
                record.load_notices = (*notices, *unmet_context(hints or LoadHints(), loadable.spec, model))
            return record.load_notices

    async def _ask_worker(self, name: str | None, question: wire.Question[wire.Result]) -> wire.Result:
        with self._track_request(runs_model=False) as record:
            async with self.models.pool.lease(await self._find_files(name, record)) as model:
                return await model.worker.ask(question)

    async def _generate(self, request: TextRequest, put: Callable[[Event], None]) -> None:
        """Runs a request to its end, and hands each event to `put`."""
        hides_reasoning = isinstance(request, ChatRequest) and not request.shows_reasoning

        def emit(event: Event) -> None:
            if not (hides_reasoning and isinstance(event, ReasoningDelta)):
                put(event)
            if not isinstance(event, Logprobs):
                record.reply.add(event)

        with self._track_request(runs_model=True) as record:
            async with self._render(request, record) as prompted:
                outline, comparison = await self._compare_with_earlier(prompted)
                job = make_job(prompted)
                events, progress = EventMaker(prompted, job, emit, comparison), record.progress
                assert progress

                def on_start(prompt_tokens: int) -> None:
                    progress.prompt_tokens = prompt_tokens
                    events.on_start(prompt_tokens)

                def on_output(output: Output) -> None:
                    progress.record(output)
                    events.on_output(output)

                await prompted.model.worker.run(job, on_output, on_start)
                self.models.pool.replied(prompted.loadable)
                self._remember(job.id, prompted, record, outline)

    async def _compare_with_earlier(self, prompted: Prompted) -> tuple[Outline | None, Comparison | None]:
        """Compares a conversation with the recent ones, if it is long enough for a second prefill to matter."""
        request = prompted.request
        if not isinstance(request, ChatRequest):
            return None, None
        if not request.tools and sum(len(message.content) for message in request.messages) < MUCH:
            return None, None
        return await asyncio.to_thread(self._rereads.compare, prompted.loadable.spec.name, request)

    def _remember(self, job: int, prompted: Prompted, record: RequestRecord, outline: Outline | None) -> None:
        """Keeps what the next turns of a conversation need of a finished reply."""
        request, reply = prompted.request, record.reply
        if not isinstance(request, ChatRequest):
            return
        if outline:
            self._rereads.remember(outline)
        for choice in reply.choices:
            if choice.calls and not request.shows_reasoning:
                self._omitted_reasoning.keep(choice.calls[0].id, choice.reasoning)
        record.logged_before = self._logged_warnings.repeated(record.model, request, reply.notices)
        self._next_turns.expect(job, prompted, reply)

    @contextlib.asynccontextmanager
    async def _render(self, request: TextRequest, record: RequestRecord) -> AsyncIterator[Prompted]:
        """Admits a request, loads its model and renders its prompt. The model stays loaded until the block ends."""
        request, loadable = await self._admit(request, record)
        if record.runs_model:
            record.progress = RequestProgress(record.model)
        if isinstance(request, ChatRequest):
            request = self._omitted_reasoning.restore(request)
        if any(pictures_in(request)):
            loadable = await self.models.with_projector(loadable)
            if loadable.files.projector:
                request = await self.pictures.read(request)
            else:
                request = without_pictures(request, await self.models.explain_no_vision(loadable.spec))
        async with self.models.pool.lease(loadable, request.hints) as model:
            prompted = await self._render_for(model, loadable, request)
            longer = await longer_context(prompted, self.models.pool) if record.runs_model else None
            if not longer:
                yield prompted
                return
        async with self.models.pool.lease(loadable, replace(request.hints, context=longer)) as model:
            yield await self._render_for(model, loadable, request)

    async def _render_for(self, model: RunningModel, loadable: Loadable, request: TextRequest) -> Prompted:
        spec = loadable.spec
        _check_kind(spec, model, "chat")
        request = replace(request, notices=(*request.notices, *unmet_context(request.hints, spec, model)))
        format = await self.models.chat_format(spec, loadable.files, model.info)
        if isinstance(request, ChatRequest):
            request = await trim_request(request, spec, model, format)
        return Prompted(request, await format.render(request), loadable, model, format)

    @contextlib.contextmanager
    def _track_request(self, *, runs_model: bool) -> Iterator[RequestRecord]:
        """Holds a request's place in the queue, and at its end writes its log line and counts it in the metrics."""
        record = RequestRecord(runs_model)
        self._requests.append(record)
        try:
            if len(self._requests) > self.settings.max_queue:
                raise QueueFull(
                    f"{self.settings.max_queue} requests are already running or waiting, which is the limit "
                    "(max_queue). Try again shortly, or start the server with a higher LLAMASERVE_MAX_QUEUE."
                )
            yield record
        except BaseException as error:
            record.error = error
            raise
        finally:
            self._requests.remove(record)
            log_request(record)
            self.metrics.observe(record)
            record.error = None  # its frames hold the record, in a cycle that would keep the request alive

    async def _admit(self, request: Request, record: RequestRecord) -> tuple[Request, Loadable]:
        """Checks a request, and returns it as it will be served, with its model's files."""
        admitted, spec = await asyncio.to_thread(lambda: admit(request, self._catalog.current(), self.settings))
        record.model = spec.name
        if isinstance(admitted, ChatRequest) and any(message.attachments for message in admitted.messages):
            reader = AttachmentReader(self.documents, self.settings, lambda: self._why_no_vision(spec))
            admitted = cast(Request, await reader.read(admitted))
        if any(pictures_in(admitted)) and not await self.models.files_if_complete(spec):
            await self.pictures.read(admitted)  # a bad picture must be refused without waiting for a download
        return admitted, await self.models.files(spec)

    async def _why_no_vision(self, spec: ModelSpec) -> str | None:
        """Returns why a model takes no pictures, or None if it does. It downloads the model if need be."""
        loadable = await self.models.with_projector(await self.models.files(spec))
        return None if loadable.files.projector else await self.models.explain_no_vision(spec)

    async def _find_files(self, name: str | None, record: RequestRecord) -> Loadable:
        spec = await self.models.find(name)
        record.model = spec.name
        return await self.models.files(spec)

    async def _preload(self) -> None:
        """Loads the models that the command line names."""
        for name in self._catalog.extra_names:
            with contextlib.suppress(LlamaserveError):  # it is in the log, and a request for the model tries again
                await self.load(name)


def _check_kind(spec: ModelSpec, model: RunningModel, kind: ModelKind) -> None:
    """Refuses a request whose route needs another kind of model."""
    actual = model.info.kind
    if actual == kind:
        return
    message = f"'{spec.name}' is {_KINDS[actual]}, and this route needs {_KINDS[kind]}."
    if (actual, kind) == ("chat", "embedding"):
        message += (
            " If it is one whose GGUF does not say so, add `pooling: last`, `mean` or `cls` to its catalog entry."
        )
    raise InvalidRequest(message, "model")
