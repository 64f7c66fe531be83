"""A worker has three threads: the main one runs the scheduler, one reads the pipe, and a clerk answers questions."""

import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from llamaserve.core.errors import InvalidRequest, LlamaserveError
from llamaserve.core.wire import (
    Answer,
    Call,
    Cancel,
    Detokenize,
    Encode,
    Load,
    Progress,
    Question,
    Shutdown,
    Start,
    Tokenize,
)
from llamaserve.llama.encoding.encoder import Encoder
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.worker.generator import Generator
from llamaserve.worker.output_batcher import OutputBatcher
from llamaserve.worker.pipe import Pipe, leave

_CLERK_STACK = 256 * 2**20  # the engine's tokenizer recurses once a character, within each slice that we give it
_PROGRESS_STEP = 0.01


class Worker:
    def __init__(self, pipe: Pipe, order: Load) -> None:
        self._pipe = pipe
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()  # for the main thread, between steps
        self._ready = threading.Event()
        self._reported = 0.0
        threading.Thread(target=self._read, daemon=True).start()  # first, to notice a front that dies during the load

        loaded = load(order.options, order.threads, self._report_progress)
        self._loaded = loaded  # the model is freed with its last reference
        self._vocabulary = Vocabulary(loaded.model)
        self._model = Generator(loaded, self._vocabulary, order) if order.options.kind == "chat" else Encoder(loaded)
        self._ready.set()
        pipe.send(loaded.report)

    def run(self) -> None:
        scheduler = self._model.scheduler if isinstance(self._model, Generator) else None
        batcher = OutputBatcher(self._pipe.send)
        while True:
            if scheduler and scheduler.has_work and self._commands.empty():
                batcher.add(scheduler.step())
            else:
                self._commands.get()()

    def _report_progress(self, fraction: float) -> None:
        if fraction >= self._reported + _PROGRESS_STEP:
            self._reported = fraction
            self._pipe.send(Progress(fraction))

    def _read(self) -> None:
        threading.stack_size(_CLERK_STACK)
        clerk = ThreadPoolExecutor(1)
        while True:
            match self._pipe.receive():
                case Call() as call:
                    clerk.submit(self._answer, call)
                case Cancel(jobs):
                    # Now, and again behind the clerk's queue, where the jobs may still be waiting.
                    cancel = partial(self._cancel, frozenset(jobs))
                    self._commands.put(cancel)
                    clerk.submit(self._commands.put, cancel)
                case Shutdown():
                    self._commands.put(self._shut_down)

    def _answer(self, call: Call) -> None:
        self._ready.wait()
        try:
            answer = Answer(call.id, self._reply_to(call.question))
        except LlamaserveError as error:
            answer = Answer(call.id, error=error)
        except Exception as error:  # a fault of ours must fail this call, not leave it waiting
            traceback.print_exc()
            answer = Answer(call.id, error=LlamaserveError(f"The worker failed with {type(error).__name__}."))
        self._pipe.send(answer)

    def _reply_to(self, question: Question[Any]) -> object:
        match question, self._model:
            case Tokenize(prompt, context), _:
                return self._vocabulary.tokenize(prompt, context)
            case Detokenize(tokens), _:
                self._vocabulary.check(tokens, "tokens")
                return [self._vocabulary.piece(token) for token in tokens]
            case Start(jobs), Generator() as generator:
                self._commands.put(partial(generator.scheduler.add, [generator.prepare(job) for job in jobs]))
                return None
            case Encode(request), Encoder() as encoder:
                return encoder.encode(request)
        raise InvalidRequest("This kind of model can't answer this kind of request.", "model")

    def _cancel(self, jobs: frozenset[int]) -> None:
        if isinstance(self._model, Generator):
            self._model.scheduler.cancel(jobs)

    def _shut_down(self) -> None:
        if isinstance(self._model, Generator):
            self._model.save()
        leave()
