"""A worker's threads, and what passes between them.

- The main thread runs steps, and owns the model's context, the scheduler and the caches. Other threads reach it only
  through `_commands`, which it runs between steps.
- The reading thread owns the pipe's input. It answers pings itself, so a long step never looks like a dead worker.
- The answering thread takes requests from `_requests`, in order. It tokenizes and prepares jobs while steps go on.
"""

import itertools
import logging
import threading
import time
import traceback
from array import array
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from llamaserve.core import wire
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.jobs import EncodeJob, Job, Output, ScaledAdapter
from llamaserve.llama.loading.model import LoadedModel, load
from llamaserve.llama.log import show_info_lines
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.worker.generation import Generation
from llamaserve.worker.pipe import OutputBatcher, Pipe, exit_process
from llamaserve.worker.warm_up import time_limit

# The engine's tokenizer recurses once a character, within each slice that we give it. Windows refuses 256 MiB.
_TOKENIZER_STACK = 255 * 2**20
_PROGRESS_STEP = 0.01


class Runner(Protocol):
    """Runs prepared jobs on the main thread, a short step at a time: a `Scheduler` or an `EncodingRunner`."""

    def add(self, prepared: Any, /) -> None: ...

    def cancel(self, job: int) -> None: ...

    @property
    def has_work(self) -> bool: ...

    def step(self) -> list[Output]: ...


class Worker:
    _runner: Runner
    _prepare: Callable[[Any], tuple[Any, int]]  # returns what the runner takes, and the job's prompt tokens

    def __init__(self, pipe: Pipe, config: wire.Load) -> None:
        """Starts the threads, loads the model, and answers the load."""
        self._pipe = pipe
        self._files = config.plan.options.files
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._requests: SimpleQueue[wire.Question[Any]] = SimpleQueue()
        self._starting: set[int] = set()  # jobs on their way to the runner. A cancel takes its job out.
        self._loaded_adapters: set[bytes] = set()  # digests; the answering thread's own record
        self._generation: Generation | None = None
        self._reported_progress = 0.0
        self._step: int | None = 0  # for pongs; None while the main thread waits for work
        self._longest_step = 0.0
        if config.resources.debug:
            show_info_lines()
            logging.basicConfig(format="%(message)s")
            logging.getLogger("llamaserve").setLevel(logging.DEBUG)

        threading.Thread(target=self._read_pipe, daemon=True).start()  # first, to notice a front that dies meanwhile
        usual_stack = threading.stack_size(_TOKENIZER_STACK)
        threading.Thread(target=self._answer_requests, daemon=True).start()
        threading.stack_size(usual_stack)

        loaded = load(config.plan.options, config.resources.threads, self._report_progress, config.plan.draft)
        self._vocabulary = Vocabulary(loaded.model)
        if config.plan.options.kind == "chat":
            self._set_up_generation(loaded, config)
        else:
            self._set_up_encoding(loaded)
        pipe.send(wire.Answer(config.id, loaded.report))

    # The main thread

    def run(self) -> None:
        """Runs commands and steps until the process exits. Commands go first."""
        batcher = OutputBatcher(self._send_outputs)
        for step in itertools.count(1):
            if self._runner.has_work and self._commands.empty():
                self._step = step
                began = time.monotonic()
                batcher.add(self._runner.step())
                self._longest_step = max(self._longest_step, time.monotonic() - began)
            else:
                self._step = None
                command = self._commands.get()
                self._step = step
                command()

    def _set_up_generation(self, loaded: LoadedModel, config: wire.Load) -> None:
        def wake() -> None:
            self._commands.put(lambda: None)

        def report_unwritable(error: OSError) -> None:
            self._pipe.send(wire.CacheUnwritable(error.strerror or str(error)))

        def give_up(error: LlamaserveError) -> None:
            self._pipe.send(wire.Answer(config.id, error))
            exit_process()

        with time_limit(config.resources.warm_up_seconds, self._files.size, give_up):
            self._generation = generation = Generation(loaded, self._vocabulary, config, wake, report_unwritable)
        self._runner, self._prepare = generation.scheduler, generation.preparer.prepare
        self._adapters, self._longest_step = generation.adapters, generation.full_step_seconds

    def _set_up_encoding(self, loaded: LoadedModel) -> None:
        # These are slow to import, and a chat model's load needs neither.
        from llamaserve.llama.encoding.encoder import Encoder
        from llamaserve.worker.encoding import EncodingRunner, prepare_encoding

        encoder = Encoder(loaded)
        self._runner, self._prepare = EncodingRunner(encoder), partial(prepare_encoding, encoder)
        self._adapters = encoder.adapters

    def _report_progress(self, fraction: float) -> None:
        if fraction >= self._reported_progress + _PROGRESS_STEP:
            self._reported_progress = fraction
            self._pipe.send(wire.Progress(fraction))

    def _add_unless_cancelled(self, job: int, prepared: object) -> None:
        if job in self._starting:
            self._starting.discard(job)
            self._runner.add(prepared)

    def _send_outputs(self, outputs: list[Output]) -> None:
        self._exit_if_overwritten()
        self._pipe.send(outputs)

    def _exit_if_overwritten(self) -> None:
        """Exits if a model file was written to. It is mapped, so all that was computed since is nonsense."""
        if self._files.overwritten():
            exit_process()  # the front names the cause

    def _shut_down(self, carries_over: bool) -> None:
        self._exit_if_overwritten()
        if self._generation:
            self._generation.close(carries_over)
        exit_process()

    # The reading thread

    def _read_pipe(self) -> None:
        while True:
            match self._pipe.receive():
                case wire.Question() as request:
                    if isinstance(request, wire.Start):
                        self._starting.add(request.job.id)
                    self._requests.put(request)
                case wire.Cancel(job):
                    self._starting.discard(job)
                    self._commands.put(partial(self._runner.cancel, job))
                case wire.Ping():
                    self._pipe.send(wire.Pong(self._step, self._longest_step))
                case wire.Shutdown(carries_over):
                    self._commands.put(partial(self._shut_down, carries_over))

    # The answering thread

    def _answer_requests(self) -> None:
        while True:
            self._answer_or_fail(self._requests.get())

    def _answer_or_fail(self, request: wire.Question[Any]) -> None:
        def send(value: object) -> None:
            self._pipe.send(wire.Answer(request.id, value))

        try:
            self._answer(request, send)
        except LlamaserveError as error:
            send(error)
        except Exception as error:  # a fault of ours must fail this request, not leave it waiting
            traceback.print_exc()
            send(LlamaserveError(f"The worker failed with {type(error).__name__}."))

    def _answer(self, request: wire.Question[Any], send: Callable[[object], None]) -> None:
        match request:
            case wire.Start(job):
                self._start(job, send)
            case wire.Count(prompt, context):
                assert self._generation
                send(self._generation.preparer.count_tokens(prompt, context))
            case wire.ReadAhead():
                assert self._generation
                next_prompt = self._generation.preparer.next_prompt(request)
                self._commands.put(partial(self._generation.scheduler.read_ahead, next_prompt))
                send(None)
            case wire.Tokenize(prompt, most):
                send(array("i", self._vocabulary.tokenize(prompt))[:most])
            case wire.Detokenize(ids):
                self._vocabulary.check_ids(ids, "tokens")
                send([self._vocabulary.piece(token) for token in ids])

    def _start(self, job: Job | EncodeJob, send: Callable[[object], None]) -> None:
        """Prepares a job, answers with its prompt tokens, and hands it to the main thread."""
        try:
            for adapter in job.adapters:
                if adapter.digest not in self._loaded_adapters:
                    self._load_adapter(adapter)
            prepared, n_tokens = self._prepare(job)
        except Exception:
            self._starting.discard(job.id)
            raise
        send(n_tokens)  # first, so that no output overtakes it
        self._commands.put(partial(self._add_unless_cancelled, job.id, prepared))

    def _load_adapter(self, adapter: ScaledAdapter) -> None:
        """Has the main thread load an adapter between steps. Waits for that, and raises its error."""
        result: SimpleQueue[LlamaserveError | None] = SimpleQueue()

        def load_and_report() -> None:
            try:
                self._adapters.load(adapter)
            except LlamaserveError as error:
                result.put(error)
            else:
                result.put(None)

        self._commands.put(load_and_report)
        if error := result.get():
            raise error
        self._loaded_adapters.add(adapter.digest)
