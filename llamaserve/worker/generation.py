"""Runs a chat model."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, product, takewhile
from pathlib import Path
from typing import NamedTuple

from llamaserve.core.errors import ContextOverflow, InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Job, Prompt
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.wire import Expect, Load
from llamaserve.llama.adapters import adapter_set
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.llama.sampling.sampler import LlamaSampler, Samplers
from llamaserve.llama.state_key import state_key
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.scheduler.backend import Pictures
from llamaserve.scheduler.caching.prefix_cache import PrefixCache
from llamaserve.scheduler.caching.read_ahead import NextPrompt
from llamaserve.scheduler.caching.snapshots import RamStore
from llamaserve.scheduler.scheduler import Scheduler
from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.thread_counts import ThreadCounts
from llamaserve.scheduler.tokens import MEDIA_ID, Tokens
from llamaserve.worker.disk_store import DiskStore, rekey
from llamaserve.worker.drafters import make_drafter
from llamaserve.worker.tile_encoder import TileOrder
from llamaserve.worker.vision import Vision
from llamaserve.worker.warm_up import warm_up


class ReadPrompt(NamedTuple):
    tokens: Tokens
    pictures: Pictures | None
    notices: list[Notice]
    preamble: int


class GenerationRunner(Scheduler):
    """The scheduler, put together around one loaded model."""

    def __init__(
        self,
        loaded: LoadedModel,
        vocabulary: Vocabulary,
        order: Load,
        wake: Callable[[], None] = lambda: None,
        on_unwritable: Callable[[OSError], None] = lambda _: None,
    ) -> None:
        """`wake` is called when there may be work again, and `on_unwritable` for the disk cache, on any thread."""
        backend, resources = LlamaBackend(loaded, order.plan.undo_on_device), order.resources
        costs = warm_up(backend, full_batch=bool(loaded.options.gpu_layers))
        ram = RamStore(order.plan.host.prompt_cache)
        self._disk = None
        if resources.disk_cache and resources.disk_cache_bytes:
            try:
                self._disk = _open_disk_store(
                    resources.disk_cache, resources.disk_cache_bytes, loaded.options, on_unwritable
                )
            except OSError as error:
                on_unwritable(error)
        cache = PrefixCache(backend, [ram, self._disk] if self._disk else [ram], order.plan.checkpoints)
        super().__init__(backend, cache, costs, make_drafter(loaded, backend, costs, order))
        backend.thread_counts = None if resources.threads else ThreadCounts(loaded.threads)
        self.adapters = backend.adapters
        self.full_step_seconds = costs.curve(0)(backend.max_batch)
        self._vocabulary = vocabulary
        self._samplers = Samplers(backend, vocabulary, shares_noise=bool(loaded.drafter))
        self._vision = Vision(order.plan.projector, loaded, backend.max_batch, wake)

    def prepare(self, job: Job) -> tuple[list[Sequence], int]:
        vocabulary, context = self._vocabulary, self._backend.context
        prompts = list(map(self._checked, job.prompts))
        for read in prompts:
            read.tokens.adapters = adapter_set(job.adapters)
        bias = self._bias_by_id(job)
        prediction = vocabulary.tokenize(job.prediction)[:context] if job.prediction else []
        sequences = []
        for index, ((prompt, pictures, notices, preamble), choice) in enumerate(product(prompts, range(job.choices))):
            # Choices differ from each other, and the first is the reply that `n: 1` gives.
            sampler = LlamaSampler(self._samplers, job, prompt, bias, None if job.seed is None else job.seed + choice)
            sequences.append(
                Sequence(
                    job,
                    index,
                    prompt,
                    sampler,
                    vocabulary,
                    context,
                    prediction,
                    bool(self._drafter),
                    pictures,
                    (*notices, *sampler.notices),
                    preamble,
                )
            )
        return sequences, sum(len(prompt.tokens) for prompt in prompts)

    def count(self, prompt: Prompt, context: int | None) -> int:
        return len(self._read(prompt, context).tokens)

    def next_prompt(self, question: Expect) -> NextPrompt:
        tokens = self._read(question.prompt, self._backend.context).tokens
        # Its last token may merge with the first word of the user's message.
        return NextPrompt(
            question.job, tokens.prefix(min(len(tokens), self._backend.context) - 1), question.keeps_reply
        )

    def close(self) -> None:
        self._vision.close()
        if self._disk:
            self._cache.keep_all()
            self._disk.close()

    def _read(self, prompt: Prompt, context: int | None) -> ReadPrompt:
        tiles: dict[bytes, TileOrder] = {}
        notices: list[Notice] = []
        tokens = self._vocabulary.read(prompt, context, partial(self._vision.lay_out, tiles=tiles, notices=notices))
        preamble = 0 if self._backend.keeps_all else self._tokens_within(prompt.preamble, tokens)
        return ReadPrompt(tokens, self._vision.pictures(tokens, tiles), notices, preamble)

    def _tokens_within(self, size: int, tokens: Tokens) -> int:
        """How many lie before the first `size` bytes end. The one that reaches there may merge with what follows."""
        ends = accumulate(len(self._vocabulary.piece(id)) if id != MEDIA_ID else size for id in tokens.ids)
        return sum(1 for _ in takewhile(lambda end: end < size, ends))

    def _checked(self, prompt: Prompt) -> ReadPrompt:
        context = self._backend.context
        read = self._read(prompt, context)
        if not read.tokens:
            raise InvalidRequest("The prompt is empty, and this model has no token to start from. Send some text.")
        if len(read.tokens) >= context:  # a reply needs room for one token
            raise ContextOverflow(len(read.tokens), context)
        return read

    def _bias_by_id(self, job: Job) -> dict[int, float]:
        by_id: dict[int, float] = {}
        for key, amount in job.logit_bias.items():
            if isinstance(key, str):
                ids = self._vocabulary.tokenize(Prompt((key,), add_bos=False), self._backend.context)
                by_id |= dict.fromkeys(ids, amount)
            else:
                by_id[key] = amount
        self._vocabulary.check(by_id, "logit_bias")
        return by_id


def _open_disk_store(
    folder: Path, capacity: int, options: LoadOptions, on_failure: Callable[[OSError], None]
) -> DiskStore:
    if later_parts := options.files.weights[1:]:
        # The first release knew a split model by its first part. What it saved holds if no other has changed since.
        changed = max(part.stat().st_ctime for part in later_parts)
        rekey(folder, state_key(options, first_part_only=True), state_key(options), since=changed)
    return DiskStore(folder, capacity, state_key(options), on_failure)
