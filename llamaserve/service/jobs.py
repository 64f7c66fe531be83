"""Turns a request into the jobs that a worker runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from llamaserve.chat.format import ChatFormat, RenderedRequest
from llamaserve.core import wire
from llamaserve.core.errors import ContextOverflow
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Ending, Job, Prompt
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, CompletionRequest, InfillRequest
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service.formats import Rendering
from llamaserve.service.trim import Messages, trim

TextRequest = ChatRequest | CompletionRequest | InfillRequest

_ROOM_TO_REPLY = 1024  # tokens that trimming leaves free when the request names no limit
_BYTES_A_TOKEN = 8  # generous; bounds how much of a prediction is read


@dataclass(frozen=True)
class Work:
    """One job a choice, and what is needed to make sense of their outputs."""

    request: TextRequest
    spec: ModelSpec
    format: ChatFormat
    context: int
    turn: RenderedRequest
    jobs: Sequence[Job]
    notices: tuple[Notice, ...]


@dataclass(frozen=True)
class JobMaker:
    spec: ModelSpec
    model: RunningModel
    rendering: Rendering

    async def make(self, request: TextRequest, notices: tuple[Notice, ...]) -> Work:
        max_tokens = self.spec.max_tokens if request.max_tokens is None else request.max_tokens
        if isinstance(request, ChatRequest) and self.spec.overflow == "trim":
            request, turn, prompts = await self._render_trimmed(request, max_tokens)
        else:
            turn, prompts = await self.render(request, self.model.context)
        for prompt in prompts:
            if len(prompt) >= self.model.context:  # a reply needs room for one token
                raise ContextOverflow(len(prompt), self.model.context)

        pattern = Job(
            id=0,
            prompt=(),
            max_tokens=max_tokens,
            sampling=request.sampling.over(self.spec.sampling.over(self.model.info.sampling)),
            logit_bias=await self._bias_by_id(request.logit_bias),
            ending=turn.ending,
            stop=tuple(filter(None, request.stop)),
            loop_guard=self.spec.loop_guard if request.loop_guard is None else request.loop_guard,
            thinking=turn.thinking,
            grammar=turn.grammar,
            visible_tokens=turn.visible_tokens,
            top_logprobs=request.top_logprobs,
            prediction=await self._tokenize_prediction(request.prediction),
        )
        if request.ignore_eos:
            pattern = _without_ending(pattern, self.spec)
        jobs = [
            replace(pattern, id=next(self.model.worker.ids), prompt=prompt, seed=_seed(request.seed, choice))
            for prompt in prompts
            for choice in range(request.choices)
        ]
        notices = (*notices, *request.notices, *self.model.notices, *turn.notices)
        return Work(request, self.spec, self.rendering.format, self.model.context, turn, jobs, notices)

    async def render(self, request: TextRequest, context: int | None) -> tuple[RenderedRequest, list[list[int]]]:
        """With a `context`, a prompt far past it is refused before all of it has been tokenised."""
        turn = await self.rendering.threads.run(self.rendering.format.prepare, request)
        return turn, [await self.model.worker.ask(wire.Tokenize(prompt, context)) for prompt in turn.prompts]

    async def _render_trimmed(
        self, request: ChatRequest, max_tokens: int | None
    ) -> tuple[ChatRequest, RenderedRequest, list[list[int]]]:
        context = self.model.context
        room = max(1, min(_ROOM_TO_REPLY if max_tokens is None else max_tokens, context // 4))
        fitting = None

        async def fits(messages: Messages) -> bool:
            nonlocal fitting
            try:
                turn, prompts = await self.render(replace(request, messages=messages), context)
            except ContextOverflow:
                return False
            if len(prompts[0]) + room > context:
                return False
            fitting = turn, prompts  # each that fits is longer than the last that did
            return True

        if not await fits(request.messages):
            kept = await trim(request.messages, fits)
            notices = _trim_notices(len(request.messages) - len(kept), context)
            request = replace(request, messages=kept, notices=(*request.notices, *notices))
        return request, *(fitting or await self.render(request, context))

    async def _bias_by_id(self, bias: Mapping[int | str, float]) -> dict[int, float]:
        by_id = {}
        for key, amount in bias.items():
            tokens = await self._tokenize(key, self.model.context) if isinstance(key, str) else [key]
            by_id.update(dict.fromkeys(tokens, amount))
        return by_id

    async def _tokenize_prediction(self, text: str) -> list[int]:
        context = self.model.context
        return (await self._tokenize(text[: context * _BYTES_A_TOKEN]))[:context] if text else []

    async def _tokenize(self, text: str, context: int | None = None) -> list[int]:
        return await self.model.worker.ask(wire.Tokenize(Prompt((text,), add_bos=False), context))


def _without_ending(job: Job, spec: ModelSpec) -> Job:
    """Bans the end tokens, as llama.cpp's `ignore_eos` does. A grammar that is complete allows nothing else."""
    if job.grammar:
        return job
    bans = dict.fromkeys(job.ending.tokens, -math.inf)
    # The ending also held the catalog's stop strings, which still apply.
    return replace(job, ending=Ending(), stop=(*job.stop, *spec.stop), logit_bias={**job.logit_bias, **bans})


def _seed(seed: int | None, choice: int) -> int | None:
    """Choices differ from each other, and the first is the reply that `n: 1` gives."""
    return None if seed is None else seed + choice


def _trim_notices(dropped: int, context: int) -> list[Notice]:
    message = (
        f"The oldest messages ({dropped}) were left out, so that the rest and a reply fit the context of {context} "
        "tokens. The catalog asks for this with `overflow: trim`."
    )
    return [Notice("history_trimmed", message)] if dropped else []
