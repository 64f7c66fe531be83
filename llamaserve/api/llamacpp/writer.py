from llamaserve.api.encoding import Json, sse, warnings
from llamaserve.api.http.errors import openai_error, status_of
from llamaserve.api.replies.logprobs import HeldLogprobs, logprob_entries
from llamaserve.api.replies.timings import timings
from llamaserve.api.replies.writer import Writer
from llamaserve.core.errors import ContextOverflow, LlamaserveError
from llamaserve.core.events import Accepted, Event, Finished, Logprobs, TextDelta, TokenLogprob
from llamaserve.service.reply import Choice, Reply

_STOP_TYPES = {"end_token": "eos", "grammar": "eos", "stop_string": "word"}


def llamacpp_error(error: LlamaserveError) -> Json:
    details = openai_error(error)["error"] | {"code": status_of(error)}
    if isinstance(error, ContextOverflow):
        details |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return {"error": details}


class NativeWriter(Writer):
    def __init__(self) -> None:
        self._model = ""
        self._held = HeldLogprobs()

    def whole(self, reply: Reply) -> Json | list[Json]:
        self._model = reply.model
        results = [self._result(choice) for choice in reply.choices]
        return results if len(results) > 1 else results[0]

    def frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                return sse({"index": event.choice, **_said(event.text, self._held.take(event.choice)), "stop": False})
            case Logprobs():
                self._held.hold(event)
            case Finished():
                return sse(_said("", self._held.take(event.choice)) | self._ending(event))
            case Accepted():
                self._model = event.model
        return ""

    def failure(self, error: LlamaserveError) -> str:
        return sse(llamacpp_error(error))

    def _result(self, choice: Choice) -> Json:
        assert choice.finished
        return _said(choice.text, choice.logprobs) | self._ending(choice.finished)

    def _ending(self, finished: Finished) -> Json:
        usage = finished.usage
        return {
            "index": finished.choice,
            "model": self._model,
            "stop": True,
            "stop_type": _STOP_TYPES.get(finished.cause, "limit"),
            "stop_cause": finished.cause,
            "stopping_word": finished.stop_string or "",
            "truncated": finished.cause == "context_full",
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": usage.completion_tokens,
            "tokens_cached": usage.prompt_tokens + usage.completion_tokens,  # what the cache holds now
            "timings": timings(finished),
            **warnings(finished.notices),
        }


def _said(text: str, tokens: list[TokenLogprob] | None) -> Json:
    return {"content": text, "completion_probabilities": logprob_entries(tokens)} if tokens else {"content": text}
