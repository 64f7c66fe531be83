"""How to prompt one model, and how its replies end."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from llamaserve.chat.infill import infill_prompt
from llamaserve.chat.markers.end_markers import ending, find_end_markers
from llamaserve.chat.parsing.parser import ReplyParser
from llamaserve.chat.prompter import Prompter
from llamaserve.chat.rendering.sources import BUILT_INS, builtin_template, choose_template
from llamaserve.chat.syntax import raw_expectation
from llamaserve.core.errors import CatalogError, InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Ending, Grammar, Prompt, ThinkingBlock
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, CompletionRequest, TextRequest

_FIX = f"Set `template:` in the model's catalog entry to a Jinja file, or to one of {BUILT_INS}."
_BASE_MODEL = Notice(
    "base_model",
    "This file has no chat template, so it looks like a base model, which only continues text. It gets a plain "
    "transcript, and its answers may be poor. Use an instruct version of the model. If this is an old instruct "
    f"model, set `template:` in its catalog entry to one of {BUILT_INS}.",
)


@dataclass(frozen=True)
class RenderedRequest:
    prompts: tuple[Prompt, ...]
    ending: Ending
    new_parser: Callable[[int], ReplyParser]  # takes the number of the choice
    grammar: Grammar | None = None
    thinking: ThinkingBlock | None = None
    visible_tokens: frozenset[int] = frozenset()
    notices: tuple[Notice, ...] = ()


class ChatFormat:
    def __init__(self, spec: ModelSpec, info: ModelInfo) -> None:
        self._vocabulary = info.vocabulary
        self._source = choose_template(spec, info)
        self.template_source = self._source.text
        self.template_origin = self._source.origin
        self.notices: tuple[Notice, ...] = (_BASE_MODEL,) if self._source.is_guess and info.kind == "chat" else ()
        self._fault = ""
        try:
            self._chat = Prompter(self._source.text, info.vocabulary)
            for_tools = self._source.for_tools
            self._tools = Prompter(for_tools, info.vocabulary) if for_tools else self._chat
        except InvalidRequest as error:
            if spec.template:
                raise CatalogError(f"{self.template_origin}: {error.message}") from None
            # Completions need no template, so the model still serves those.
            self._chat = self._tools = Prompter(builtin_template("plain"), info.vocabulary)
            self._fault = f"{error.message} {_FIX}"
            self.notices = (Notice("broken_template", self._fault),)
        self.supports_tools = self._tools.syntax.native_tools
        self.thinks = self._chat.syntax.thinks
        self.end_markers = find_end_markers(spec, info.vocabulary, [self._chat.turns, self._tools.turns])
        self._ending = ending(self.end_markers)

    def prepare(self, request: TextRequest) -> RenderedRequest:
        """The result's `notices` are all that concern this request: its own, the model's and the template's."""
        if isinstance(request, ChatRequest):
            return self._prepare_chat(request)
        if isinstance(request, CompletionRequest):
            prompts = tuple(Prompt(tuple(self._chat.guard.as_written(parts))) for parts in request.prompts)
        else:
            prompts = (infill_prompt(request, self._vocabulary, self._chat.guard),)
        expected = raw_expectation(request)
        no_words = replace(self._ending, line_starts=())  # they end a turn of a transcript, and this is none
        return RenderedRequest(prompts, no_words, expected.new_parser, expected.grammar, notices=request.notices)

    def empty_reply(self) -> Notice:
        """The likely cause of a reply that ended at once."""
        if self._source.is_guess:
            cause = "It has no chat template, so it is probably a base model. Use an instruct version of it."
        elif self.template_origin != "GGUF":
            cause = f"The template set at {self.template_origin} may not be the one that it was trained on."
        else:
            cause = (
                "Base models do this when their file carries a template that they were not trained on. "
                "Use an instruct version of the model, or set `template: plain` in its catalog entry."
            )
        return Notice("empty_reply", f"The model ended its reply without writing anything. {cause}")

    def _prepare_chat(self, request: ChatRequest) -> RenderedRequest:
        if self._fault:
            raise InvalidRequest(self._fault, "model")
        uses_tools = request.tools or any(message.calls for message in request.messages)
        prompter = self._tools if uses_tools else self._chat
        prompt, expected, notices = prompter.prompt(request)
        return RenderedRequest(
            prompts=(prompt,),
            ending=self._ending,
            new_parser=prompter.parser(request, expected),
            grammar=expected.grammar,
            thinking=expected.thinking,
            visible_tokens=prompter.visible_tokens - self._ending.tokens,
            notices=(*notices, *self.notices),
        )
