"""Runs an embedding or rerank model. Windows go in the order of their jobs, as many to a step as fit."""

from dataclasses import dataclass, field

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.jobs import EncodeJob, Output
from llamaserve.llama.adapters import adapter_set
from llamaserve.llama.encoding.encoder import Encoder, Rows
from llamaserve.llama.encoding.inputs import Window
from llamaserve.scheduler.tokens import AdapterSet


@dataclass(eq=False)
class Encoding:
    """One job in progress."""

    job: EncodeJob
    windows: list[Window]
    adapters: AdapterSet
    rows: list[Rows] = field(default_factory=list)  # of the windows that have run


def prepare_encoding(encoder: Encoder, job: EncodeJob) -> tuple[Encoding, int]:
    """Tokenizes a job into windows, and also returns their tokens. It never touches the model's context."""
    windows = encoder.read(job.request)
    return Encoding(job, windows, adapter_set(job.adapters)), sum(len(window.tokens) for window in windows)


class EncodingRunner:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._queue: dict[int, Encoding] = {}  # by job

    def add(self, encoding: Encoding) -> None:
        self._queue[encoding.job.id] = encoding

    def cancel(self, job: int) -> None:
        self._queue.pop(job, None)

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    def step(self) -> list[Output]:
        """Runs one batch of windows, and returns an output for each job that this finished or failed."""
        batch = self._schedule()
        self._encoder.adapters.use(batch[0][0].adapters)
        try:
            rows = self._encoder.run([window for _, window in batch])
        except LlamaserveError as error:
            return [Output(self._queue.pop(job).job.id, error=error) for job in {each.job.id for each, _ in batch}]
        for (encoding, _), row in zip(batch, rows, strict=True):
            encoding.rows.append(row)
        return [self._finish(each) for each in list(self._queue.values()) if len(each.rows) == len(each.windows)]

    def _schedule(self) -> list[tuple[Encoding, Window]]:
        """Returns the next windows that fit a step and share their adapters. A longer one gets a step to itself."""
        batch: list[tuple[Encoding, Window]] = []
        budget = self._encoder.step_tokens
        for encoding in self._queue.values():
            if batch and encoding.adapters != batch[0][0].adapters:
                break
            for window in encoding.windows[len(encoding.rows) :]:
                budget -= len(window.tokens)
                if batch and (budget < 0 or len(batch) == self._encoder.step_windows):
                    return batch
                batch.append((encoding, window))
        return batch

    def _finish(self, encoding: Encoding) -> Output:
        job = self._queue.pop(encoding.job.id).job
        try:
            return Output(job.id, encoded=self._encoder.result(job.request, encoding.windows, encoding.rows))
        except LlamaserveError as error:
            return Output(job.id, error=error)
