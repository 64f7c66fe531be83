"""A worker has three threads: the main one runs steps, one reads the pipe, and one answers questions."""

import itertools
import threading
import time
import traceback
from array import array
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from llamaserve.core import wire
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.jobs import Output
from llamaserve.llama.adapters import Adapters
from llamaserve.llama.encoding.encoder import Encoder
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.worker.encoding import EncodingRunner
from llamaserve.worker.generation import GenerationRunner
from llamaserve.worker.pipe import OutputBatcher, Pipe, leave
from llamaserve.worker.warm_up import time_limit

# The engine's tokenizer recurses once a character, within each slice that we give it. Windows refuses 256 MiB.
_TOKENIZER_STACK = 255 * 2**20
_PROGRESS_STEP = 0.01

AnyJob = TypeVar("AnyJob", contravariant=True)
Prepared = TypeVar("Prepared")


class Runner(Protocol[AnyJob, Prepared]):
    """Runs one model's jobs, a short step at a time. All but `prepare` is called on the main thread."""

    adapters: Adapters
    full_step_seconds: float  # an estimate

    def prepare(self, job: AnyJob) -> tuple[Prepared, int]:
        """Reads the job and counts its tokens, or refuses it. It touches no model state, so it may overlap a step."""

    def add(self, prepared: Prepared, /) -> None: ...

    def cancel(self, job: int) -> None: ...

    @property
    def has_work(self) -> bool: ...

    def step(self) -> list[Output]: ...

    def close(self) -> None: ...


class Worker:
    def __init__(self, pipe: Pipe, order: wire.Load) -> None:
        self._pipe = pipe
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()  # for the main thread, between steps
        self._questions: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._files = order.plan.options.files
        self._reported = 0.0
        self._step: int | None = 0  # None while the main thread waits for work
        self._longest_step = 0.0
        threading.Thread(target=self._read, daemon=True).start()  # first, to notice a front that dies during the load
        usual_stack = threading.stack_size(_TOKENIZER_STACK)
        threading.Thread(target=self._answer_all, daemon=True).start()
        threading.stack_size(usual_stack)

        loaded = load(order.plan.options, order.resources.threads, self._report_progress, order.plan.draft)
        self._vocabulary = Vocabulary(loaded.model)
        self._runner: Runner[Any, Any]
        if order.plan.options.kind == "chat":
            with time_limit(order.plan.options.files.size, partial(self._give_up, order)):
                self._runner = GenerationRunner(loaded, self._vocabulary, order, self._wake, self._tell_unwritable)
        else:
            self._runner = EncodingRunner(Encoder(loaded))
        pipe.send(wire.Answer(order.id, loaded.report))

    def run(self) -> None:
        batcher, self._longest_step = OutputBatcher(self._send_outputs), self._runner.full_step_seconds
        for step in itertools.count(1):
            if self._runner.has_work and self._commands.empty():
                self._step, began = step, time.monotonic()
                batcher.add(self._runner.step())
                self._longest_step = max(self._longest_step, time.monotonic() - began)
            else:
                self._step = None
                command, self._step = self._commands.get(), step
                command()

    def _send_outputs(self, outputs: list[Output]) -> None:
        self._exit_if_overwritten()
        self._pipe.send(outputs)

    def _exit_if_overwritten(self) -> None:
        """The weights are mapped, so whatever was computed since is nonsense. The front names the cause."""
        if self._files.overwritten():
            leave()

    def _tell_unwritable(self, error: OSError) -> None:
        self._pipe.send(wire.CacheUnwritable(error.strerror or str(error)))

    def _between_steps(self, work: Callable[[], None]) -> None:
        """Waits for it, and raises its error."""
        errors: SimpleQueue[LlamaserveError | None] = SimpleQueue()

        def run() -> None:
            try:
                work()
            except LlamaserveError as error:
                errors.put(error)
            else:
                errors.put(None)

        self._commands.put(run)
        if error := errors.get():
            raise error

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    def _report_progress(self, fraction: float) -> None:
        if fraction >= self._reported + _PROGRESS_STEP:
            self._reported = fraction
            self._pipe.send(wire.Progress(fraction))

    def _read(self) -> None:
        while True:
            match self._pipe.receive():
                case wire.Question() as question:
                    self._questions.put(partial(self._try_to_answer, question))
                case wire.Cancel(job):
                    # Now, and again behind the questions, where the job's Start may still be waiting.
                    cancel = partial(self._runner.cancel, job)
                    self._commands.put(cancel)
                    self._questions.put(partial(self._commands.put, cancel))
                case wire.Ping():
                    self._pipe.send(wire.Pong(self._step, self._longest_step))
                case wire.Shutdown():
                    self._commands.put(self._shut_down)

    def _give_up(self, order: wire.Load, error: LlamaserveError) -> None:
        self._pipe.send(wire.Answer(order.id, error))
        leave()

    def _answer_all(self) -> None:
        while True:
            self._questions.get()()

    def _try_to_answer(self, question: wire.Question[Any]) -> None:
        def send(value: object) -> None:
            self._pipe.send(wire.Answer(question.id, value))

        try:
            self._answer(question, send)
        except LlamaserveError as error:
            send(error)
        except Exception as error:  # a fault of ours must fail this question, not leave it waiting
            traceback.print_exc()
            send(LlamaserveError(f"The worker failed with {type(error).__name__}."))

    def _answer(self, question: wire.Question[Any], send: Callable[[object], None]) -> None:
        match question:
            case wire.Start(job):
                for adapter in filter(self._runner.adapters.lacks, job.adapters):
                    self._between_steps(partial(self._runner.adapters.load, adapter))
                prepared, tokens = self._runner.prepare(job)
                send(tokens)  # first, so that no output overtakes it
                self._commands.put(partial(self._runner.add, prepared))
            case wire.Count(prompt, context):
                assert isinstance(self._runner, GenerationRunner)
                send(self._runner.count(prompt, context))
            case wire.Expect():
                assert isinstance(self._runner, GenerationRunner)
                self._commands.put(partial(self._runner.read_ahead, self._runner.next_prompt(question)))
                send(None)
            case wire.Tokenize(prompt, most):
                send(array("i", self._vocabulary.tokenize(prompt))[:most])
            case wire.Detokenize(ids):
                self._vocabulary.check(ids, "tokens")
                send([self._vocabulary.piece(token) for token in ids])

    def _shut_down(self) -> None:
        self._exit_if_overwritten()
        self._runner.close()
        leave()
