"""Counts what the service does, for Prometheus."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.responses import Response

from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result, Route
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Accepted, Encoded, Event, Finished, Notice
from llamaserve.core.requests import ChatRequest, CompletionRequest, EmbedRequest, InfillRequest, RerankRequest
from llamaserve.service.service import Service
from llamaserve.settings import Settings

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class MeteredService(Service):
    """Labels hold only names from the catalog, so a client can't make them grow."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._metrics = CollectorRegistry()
        self._outcomes = self._counter("requests", "Requests to a model: ok, cancelled or an error code.", "outcome")
        self._replies = self._counter("replies", "Replies, by why they ended.", "model", "cause")
        self._tokens = self._counter("tokens", "Tokens, by kind.", "model", "kind")
        self._warnings = self._counter("warnings", "Warnings on replies.", "model", "code")
        self._prompt_seconds = self._histogram("prompt_seconds", "Time from acceptance to the first token.")
        self._reply_seconds = self._histogram("reply_seconds", "Time from the first token to the last.")
        self._loaded = self._gauge("model_loaded", "1 while the model is loaded.")
        self._active = self._gauge("model_requests", "Requests that run or wait.")
        self._memory = self._gauge("model_memory_bytes", "The engine's buffers.", "place")

    async def generate(self, request: ChatRequest | CompletionRequest | InfillRequest) -> AsyncGenerator[Event, None]:
        model = ""
        with self._outcome():
            async with aclosing(super().generate(request)) as events:
                async for event in events:
                    if type(event) is Accepted:
                        model = event.model
                    elif type(event) is Finished:
                        self._record(model, event)
                    yield event

    async def encode(self, request: EmbedRequest | RerankRequest, notices: tuple[Notice, ...] = ()) -> Encoded:
        with self._outcome():
            encoded = await super().encode(request, notices)
        self._tokens.labels(encoded.model, "prompt").inc(encoded.tokens)
        self._count_warnings(encoded.model, encoded.notices)
        return encoded

    async def exposition(self) -> bytes:
        cards = await self.models()
        for gauge in (self._loaded, self._active, self._memory):
            gauge.clear()  # a model may have left the catalog
        for card in cards:
            name = card.spec.name
            self._loaded.labels(name).set(card.state == "loaded")
            self._active.labels(name).set(card.requests)
            self._memory.labels(name, "device").set(card.device_bytes)
            self._memory.labels(name, "host").set(card.host_bytes)
        return generate_latest(self._metrics)

    @contextmanager
    def _outcome(self) -> Iterator[None]:
        outcome = "cancelled"
        try:
            yield
            outcome = "ok"
        except Exception as error:
            outcome = error.code if isinstance(error, LlamaserveError) else LlamaserveError.code
            raise
        finally:
            self._outcomes.labels(outcome).inc()

    def _record(self, model: str, finished: Finished) -> None:
        self._replies.labels(model, finished.cause).inc()
        self._prompt_seconds.labels(model).observe(finished.timings.prompt_seconds)
        self._reply_seconds.labels(model).observe(finished.timings.reply_seconds)
        for name, count in asdict(finished.usage).items():
            self._tokens.labels(model, name.removesuffix("_tokens")).inc(count)
        self._count_warnings(model, finished.notices)

    def _count_warnings(self, model: str, notices: tuple[Notice, ...]) -> None:
        for notice in notices:
            self._warnings.labels(model, notice.code).inc()

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "llamaserve", registry=self._metrics)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, ("model", *labels), "llamaserve", registry=self._metrics)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, ("model",), "llamaserve", registry=self._metrics, buckets=_SECONDS)


async def metrics(service: Service, _: Body) -> Result:
    """Give counters and gauges in Prometheus's text format."""
    assert isinstance(service, MeteredService)
    return Response(await service.exposition(), media_type="text/plain; version=0.0.4")


ROUTES = (Route("GET", "/metrics", metrics),)
