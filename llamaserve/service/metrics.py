"""Counts what the service does, for Prometheus."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Finished, Notice
from llamaserve.service.models.card import ModelCard
from llamaserve.service.request_log import RequestRecord

_BUCKET_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The server's counters and gauges. Labels hold only catalog names, so a client can't make them grow."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        counter = partial(Counter, namespace="llamaserve", registry=self._registry)
        gauge = partial(Gauge, namespace="llamaserve", registry=self._registry)
        histogram = partial(Histogram, namespace="llamaserve", registry=self._registry, buckets=_BUCKET_SECONDS)
        self._outcomes = counter("requests", "Requests to a model: ok, cancelled or an error code.", ["outcome"])
        self._replies = counter("replies", "Replies, by why they ended.", ["model", "cause"])
        self._tokens = counter("tokens", "Tokens, by kind.", ["model", "kind"])
        self._warnings = counter("warnings", "Warnings on replies.", ["model", "code"])
        self._prompt_seconds = histogram("prompt_seconds", "Time from acceptance to the first token.", ["model"])
        self._reply_seconds = histogram("reply_seconds", "Time from the first token to the last.", ["model"])
        self._loaded = gauge("model_loaded", "1 while the model is loaded.", ["model"])
        self._active = gauge("model_requests", "Requests that run or wait.", ["model"])
        self._memory = gauge("model_memory_bytes", "The engine's buffers.", ["model", "place"])

    def observe(self, record: RequestRecord) -> None:
        """Counts a request that is over."""
        if record.runs_model:
            self._outcomes.labels(_outcome(record.error)).inc()
        for finished in record.reply.ends:
            self._count_reply(record.model, finished)
        if record.encoded:
            self._tokens.labels(record.model, "prompt").inc(record.encoded.tokens)
            self._count_warnings(record.model, record.encoded.notices)

    def exposition(self, cards: Iterable[ModelCard]) -> bytes:
        """Returns all metrics in Prometheus's text format, with the gauges set from the cards."""
        for gauge in (self._loaded, self._active, self._memory):
            gauge.clear()  # a model may have left the catalog
        for card in cards:
            name = card.spec.name
            self._loaded.labels(name).set(card.state == "loaded")
            self._active.labels(name).set(card.requests)
            self._memory.labels(name, "device").set(card.device_bytes)
            self._memory.labels(name, "host").set(card.host_bytes)
        return generate_latest(self._registry)

    def _count_reply(self, model: str, finished: Finished) -> None:
        self._replies.labels(model, finished.cause).inc()
        self._prompt_seconds.labels(model).observe(finished.timings.prompt_seconds)
        self._reply_seconds.labels(model).observe(finished.timings.reply_seconds)
        for name, count in asdict(finished.usage).items():
            self._tokens.labels(model, name.removesuffix("_tokens")).inc(count)
        self._count_warnings(model, finished.notices)

    def _count_warnings(self, model: str, notices: tuple[Notice, ...]) -> None:
        for notice in notices:
            self._warnings.labels(model, notice.code).inc()


def _outcome(error: BaseException | None) -> str:
    """Returns a request's `outcome` label. Cancellation is the error that is not an Exception."""
    if isinstance(error, Exception):
        return error.code if isinstance(error, LlamaserveError) else LlamaserveError.code
    return "cancelled" if error else "ok"
