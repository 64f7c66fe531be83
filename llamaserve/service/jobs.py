"""Turns a request into the job that a worker runs, and the job's outputs into the request's events."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from llamaserve.chat.format import RenderedRequest
from llamaserve.chat.parsing.parser import ReplyParser
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import (
    Accepted,
    CallStarted,
    Delta,
    Event,
    Finished,
    FinishReason,
    Logprobs,
    Notice,
    TextDelta,
    Timings,
)
from llamaserve.core.jobs import Ending, Finish, Job, Output, Prompt, ScaledAdapter
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import InputType, TextRequest
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service.conversations.rereads import Comparison
from llamaserve.service.endings import CUT_SHORT, EndingNotices
from llamaserve.service.models.formats import ThreadedFormat

_BYTES_A_TOKEN = 8  # generous; bounds how much of a prediction is tokenized


class Prompted(NamedTuple):
    """A request as it will be served, with its prompt and its model."""

    request: TextRequest
    rendered: RenderedRequest
    loadable: Loadable
    model: RunningModel
    format: ThreadedFormat


def make_job(prompted: Prompted) -> Job:
    """Returns the job for a request, with the catalog's settings where it gives none, and then the file's."""
    request, rendered, loadable, model, _ = prompted
    spec = loadable.spec
    prediction = request.prediction[: model.context * _BYTES_A_TOKEN]
    job = Job(
        prompts=rendered.prompts,
        choices=request.choices,
        max_tokens=spec.max_tokens if request.max_tokens is None else request.max_tokens,
        sampling=request.sampling.over(spec.sampling.over(model.info.sampling)),
        seed=spec.seed if request.seed is None else request.seed,
        adapters=scaled_adapters(loadable, request.adapter_scales),
        logit_bias=request.logit_bias,
        ending=rendered.ending,
        stop=(*filter(None, request.stop), *rendered.stop),
        bad_words=tuple(filter(None, request.bad_words)),
        reports_progress=request.reports_progress,
        reports_long_prefill=True,
        loop_guard=spec.loop_guard if request.loop_guard is None else request.loop_guard,
        thinking=rendered.shape.thinking,
        grammar=rendered.shape.grammar,
        visible_tokens=rendered.visible_tokens,
        top_logprobs=request.top_logprobs,
        prediction=Prompt((prediction,), add_bos=False) if prediction else None,
    )
    # A grammar that is complete allows nothing but the end.
    if not request.ignore_eos or (job.grammar and not job.grammar.triggers):
        return job
    # As in llama.cpp, the end tokens are banned.
    bias = {key: amount for key, amount in job.logit_bias.items() if key not in job.ending.tokens}
    bans = dict.fromkeys(job.ending.tokens, -math.inf)  # last, so that they win over a bias given as text
    return replace(job, ending=Ending(), logit_bias=bias | bans)


def scaled_adapters(loadable: Loadable, scales: Mapping[int, float] | None = None) -> tuple[ScaledAdapter, ...]:
    """Returns the adapters that a request runs with. `scales` replace all the catalog's, as in llama-server."""
    if scales is None:
        scales = {index: adapter.scale for index, adapter in enumerate(loadable.spec.adapters)}
    count = len(loadable.spec.adapters)
    if count and any(scale and id >= count for id, scale in scales.items()):
        raise InvalidRequest(f"`lora` names an adapter that the entry lacks. Its ids are 0 to {count - 1}.", "lora")
    listed = enumerate(zip(loadable.files.adapters, loadable.adapter_digests, strict=True))
    return tuple(ScaledAdapter(files.path, digest, scales[id]) for id, (files, digest) in listed if scales.get(id))


def _unknown_adapters(loadable: Loadable, scales: Mapping[int, float] | None) -> tuple[Notice, ...]:
    """Returns the warning for a request that scales adapters of an entry that has none."""
    if loadable.spec.adapters or not scales:
        return ()
    why = f"the catalog entry of '{loadable.spec.name}' has no `adapters`"
    return (Notice("ignored_field", f"`lora` was not applied: {why}."),)


def prefix_for(input_type: InputType | None, spec: ModelSpec, info: ModelInfo) -> str:
    """Returns the catalog's prefix, or else the prompt that sentence-transformers would take from the model's repo."""
    written = spec.prefixes.query if input_type == "query" else spec.prefixes.document
    if written is not None:
        return written
    default = info.prefixes.get("default", "")
    return info.prefixes.get(input_type, default) if input_type else default


class EventMaker:
    """Turns a job's outputs into events: parses each choice's text, times it, and says why it ended."""

    def __init__(
        self, prompted: Prompted, job: Job, emit: Callable[[Event], None], comparison: Comparison | None
    ) -> None:
        request, rendered, loadable, model, format = prompted
        spec = loadable.spec
        self._request, self._spec, self._emit = request, spec, emit
        self._endings = EndingNotices(request, spec, format.format, model.context)
        self._context, self._sampling = model.context, job.sampling
        self._comparison = comparison
        self._may_reason = job.thinking is not None and job.thinking.budget != 0
        self._notices = (
            *request.notices,
            *model.notices,
            *rendered.notices,
            *_unknown_adapters(loadable, request.adapter_scales),
        )
        self._parsers = [ReplyParser(rendered.shape, index) for index in range(len(rendered.prompts) * request.choices)]
        self._began = time.perf_counter()
        self._first_output: dict[int, float] = {}  # by choice
        self._answered: set[int] = set()  # the choices that have text or a call

    def on_start(self, prompt_tokens: int) -> None:
        self._emit(Accepted(self._spec.name, prompt_tokens, self._context, self._sampling, self._may_reason))

    def on_output(self, output: Output) -> None:
        progress = output.progress
        if not progress or progress.usage.completion_tokens or output.finish:
            self._first_output.setdefault(output.choice, time.perf_counter())
        if progress and self._request.reports_progress:
            self._emit(replace(progress, timings=self._timings(output.choice)))
        if output.logprobs:
            self._emit(Logprobs(output.choice, output.logprobs))
        if output.text or output.reasoning is not None:
            self._emit_all(self._parsers[output.choice].feed(output.text, output.reasoning))
        if output.finish:
            self._finish(output.choice, output.finish)

    def _emit_all(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if isinstance(delta, CallStarted) or (isinstance(delta, TextDelta) and delta.text.strip()):
                self._answered.add(delta.choice)
            self._emit(delta)

    def _timings(self, choice: int) -> Timings:
        now = time.perf_counter()
        first = self._first_output.get(choice, now)
        return Timings(first - self._began, now - first)

    def _finish(self, choice: int, finish: Finish) -> None:
        """Emits what the parser held back, and then the choice's `Finished`."""
        parser = self._parsers[choice]
        cut_short = finish.cause in CUT_SHORT
        timings = self._timings(choice)
        # Tokens that arrive together would seem to have taken no time.
        timings = replace(timings, reply_seconds=max(timings.reply_seconds, finish.step_seconds))
        self._emit_all(parser.close(cut_short, finish.still_thinking))
        if parser.calls:
            finish = replace(finish, still_thinking=False)
        usage = finish.usage
        if choice % self._request.choices:  # only a prompt's first choice counts its tokens
            usage = replace(usage, prompt_tokens=0, cached_tokens=0)
        reason: FinishReason = "stop"
        if cut_short:
            reason = "length"
        elif parser.has_calls_to_run:
            reason = "tool_calls"
        notices = (
            *self._notices,
            *finish.notices,
            *(self._comparison.notices(usage, timings.prompt_seconds) if self._comparison else ()),
            *parser.notices,
            *self._endings.explain(finish, is_empty=choice not in self._answered, has_calls=bool(parser.calls)),
            *(() if cut_short else parser.mismatches()),
        )
        notices = tuple(dict.fromkeys(notices))
        self._emit(Finished(choice, reason, finish.cause, finish.stop_string, usage, timings, notices, finish.tokens))
