from collections.abc import Sequence

from llamaserve.api.encoding import Json, sse, warnings
from llamaserve.api.http.errors import openai_error, status_of
from llamaserve.api.llamacpp.body import NativeBody
from llamaserve.api.replies.logprobs import HeldLogprobs, logprob_entries
from llamaserve.api.replies.timings import ProgressFields, timings
from llamaserve.api.replies.writer import Writer
from llamaserve.core.errors import ContextOverflow, LlamaserveError
from llamaserve.core.events import Accepted, Event, Finished, Logprobs, TextDelta, TokenLogprob, TokenProgress
from llamaserve.service.reply import Choice, Reply

_STOP_TYPES = {"end_token": "eos", "grammar": "eos", "stop_string": "word"}


def llamacpp_error(error: LlamaserveError) -> Json:
    details = openai_error(error)["error"] | {"code": status_of(error)}
    if isinstance(error, ContextOverflow):
        details |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return {"error": details}


class NativeWriter(Writer):
    def __init__(self, body: NativeBody, prompts: Sequence[object]) -> None:
        self._body = body
        self._prompts = prompts
        self._totals = Reply()
        self._held = HeldLogprobs()
        self._progress = ProgressFields(body)
        self._with_new_line: set[int] = set()

    def whole(self, reply: Reply) -> Json | list[Json]:
        self._totals = reply
        results = [self._result(choice) for choice in reply.choices]
        return results if len(results) > 1 else results[0]

    def frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                self._with_new_line |= {event.choice} if "\n" in event.text else set()
                said = _said(event.text, self._held.take(event.choice))
                return sse({"index": event.choice, **said, "stop": False, **self._progress.of_text(event.choice)})
            case TokenProgress() if progress := self._progress.of_prompt(event):
                return sse({"index": event.choice, "content": "", "stop": False, **progress})
            case Logprobs():
                self._held.hold(event)
            case Finished():
                has_new_line = event.choice in self._with_new_line
                return sse(self._ending(_said("", self._held.take(event.choice)), event, has_new_line))
            case Accepted():
                self._totals.add(event)
        return ""

    def failure(self, error: LlamaserveError) -> str:
        return sse(llamacpp_error(error))

    def _result(self, choice: Choice) -> Json:
        assert choice.finished
        return self._ending(_said(choice.text, choice.logprobs), choice.finished, "\n" in choice.text)

    def _ending(self, said: Json, finished: Finished, has_new_line: bool) -> Json:
        usage, body = finished.usage, self._body
        asked = {"n_predict": body.max_tokens, "seed": body.seed, "stop": body.stop}
        ending = said | {
            "index": finished.choice,
            "model": self._totals.model,
            "prompt": self._prompts[finished.choice // body.n],
            "generation_settings": self._totals.sampling.model_dump() | asked,
            "tokens": finished.tokens if body.return_tokens else (),
            "has_new_line": has_new_line,
            "stop": True,
            "stop_type": _STOP_TYPES.get(finished.cause, "limit"),
            "stop_cause": finished.cause,
            "stopping_word": finished.stop_string or "",
            "truncated": finished.cause == "context_full",
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": usage.prompt_tokens + usage.completion_tokens,  # what the cache holds now
            "timings": timings(finished),
        }
        return (_only(ending, body.response_fields) if body.response_fields else ending) | warnings(finished.notices)


def _only(fields: Json, paths: list[str]) -> Json:
    inner = {
        f"{name}/{key}": each
        for name, value in fields.items()
        if isinstance(value, dict)
        for key, each in value.items()
    }
    return {path: value for path, value in (fields | inner).items() if path in paths}


def _said(text: str, tokens: list[TokenLogprob] | None) -> Json:
    return {"content": text, "completion_probabilities": logprob_entries(tokens)} if tokens else {"content": text}
