"""Turns a chat model's jobs into sequences: tokenizes, checks and compiles all that the scheduler will need."""

from functools import partial
from itertools import accumulate, product, takewhile
from typing import NamedTuple

from llamaserve.core import wire
from llamaserve.core.errors import ContextOverflow, InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Job, Prompt
from llamaserve.llama.adapters import adapter_set
from llamaserve.llama.sampling.sampler import SamplerFactory
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.scheduler.backend import Pictures
from llamaserve.scheduler.caching.checkpoints import Preamble
from llamaserve.scheduler.caching.read_ahead import NextPrompt
from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.tokens import MEDIA_ID, Tokens
from llamaserve.worker.tile_encoder import TileRequest
from llamaserve.worker.vision import Vision


class _TokenizedPrompt(NamedTuple):
    tokens: Tokens
    pictures: Pictures | None
    notices: list[Notice]
    preamble: Preamble


class Preparer:
    """Belongs to the answering thread. It never touches the model's context, so it can work while a step runs."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        samplers: SamplerFactory,
        vision: Vision,
        context: int,
        *,
        needs_checkpoints: bool,
        speculates: bool,
    ) -> None:
        self._vocabulary, self._samplers, self._vision, self._context = vocabulary, samplers, vision, context
        self._needs_checkpoints, self._speculates = needs_checkpoints, speculates

    def prepare(self, job: Job) -> tuple[list[Sequence], int]:
        """Returns a sequence for each of the job's replies, and its prompts' tokens. Raises if it can't run."""
        prompts = [self._tokenize_and_check(prompt) for prompt in job.prompts]
        for prompt in prompts:
            prompt.tokens.adapters = adapter_set(job.adapters)
        bias = self._bias_by_id(job)
        prediction = self._vocabulary.tokenize(job.prediction)[: self._context] if job.prediction else []
        sequences = []
        for index, (prompt, choice) in enumerate(product(prompts, range(job.choices))):
            # Choices differ from each other, and the first is the reply that `n: 1` gives.
            sampler = self._samplers.make(job, prompt.tokens, bias, None if job.seed is None else job.seed + choice)
            sequence = Sequence(
                job,
                index,
                prompt.tokens,
                sampler,
                self._vocabulary,
                self._context,
                prediction=prediction,
                jumps_forward=self._speculates,
                pictures=prompt.pictures,
                notices=(*prompt.notices, *sampler.notices),
                preamble=prompt.preamble,
            )
            sequences.append(sequence)
        return sequences, sum(len(prompt.tokens) for prompt in prompts)

    def count_tokens(self, prompt: Prompt, context: int | None) -> int:
        return len(self._tokenize(prompt, context).tokens)

    def next_prompt(self, request: wire.ReadAhead) -> NextPrompt:
        """Tokenizes the start of a next prompt, less its last token, which may merge with the user's first word."""
        tokens = self._tokenize(request.prompt, self._context).tokens
        return NextPrompt(request.job, tokens.prefix(min(len(tokens), self._context) - 1), request.keeps_reply)

    def _tokenize_and_check(self, prompt: Prompt) -> _TokenizedPrompt:
        tokenized = self._tokenize(prompt, self._context)
        if not tokenized.tokens:
            raise InvalidRequest("The prompt is empty, and this model has no token to start from. Send some text.")
        if len(tokenized.tokens) >= self._context:  # a reply needs a cell for one token
            raise ContextOverflow(len(tokenized.tokens), self._context)
        return tokenized

    def _tokenize(self, prompt: Prompt, context: int | None) -> _TokenizedPrompt:
        tiles: dict[bytes, TileRequest] = {}
        notices: list[Notice] = []
        add_picture = partial(self._vision.add_picture, tiles=tiles, notices=notices)
        tokens = self._vocabulary.tokenize_prompt(prompt, context, add_picture)
        preamble = Preamble()
        if self._needs_checkpoints:
            offsets = min(prompt.system_start, prompt.preamble), prompt.preamble
            preamble = Preamble(*(self._count_tokens_before(offset, tokens) for offset in offsets))
        return _TokenizedPrompt(tokens, self._vision.prompt_pictures(tokens, tiles), notices, preamble)

    def _count_tokens_before(self, offset: int, tokens: Tokens) -> int:
        """Counts the text tokens that end before a byte offset. The one that reaches it may merge with what follows."""
        text_ids = takewhile(lambda id: id != MEDIA_ID, tokens.ids)
        ends = accumulate(len(self._vocabulary.piece(id)) for id in text_ids)
        return sum(1 for _ in takewhile(lambda end: end < offset, ends))

    def _bias_by_id(self, job: Job) -> dict[int, float]:
        """Returns the job's `logit_bias`, with each text key replaced by all of its tokens."""
        by_id: dict[int, float] = {}
        for key, amount in job.logit_bias.items():
            if isinstance(key, str):
                ids = self._vocabulary.tokenize(Prompt((key,), add_bos=False), self._context)
                by_id |= dict.fromkeys(ids, amount)
            else:
                by_id[key] = amount
        self._vocabulary.check_ids(by_id, "logit_bias")
        return by_id
