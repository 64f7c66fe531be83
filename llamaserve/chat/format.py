"""How to prompt one model, and how its replies end."""

import re
from dataclasses import dataclass, replace

from llamaserve.chat.grammars.replies import answer_constraint
from llamaserve.chat.infill import infill_prompt
from llamaserve.chat.markers.end_markers import ending, find_end_markers, is_part_of_reply
from llamaserve.chat.markers.guard import MarkerGuard
from llamaserve.chat.markers.turn_markers import find_turn_markers
from llamaserve.chat.parsing.parser import ReplyShape
from llamaserve.chat.pictures import with_pictures
from llamaserve.chat.presets import with_presets
from llamaserve.chat.rendering.probing import SYSTEM, USER
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import TemplateFailed
from llamaserve.chat.rendering.sources import BUILT_INS, builtin_template, choose_template
from llamaserve.chat.rendering.template import Template
from llamaserve.chat.syntax import ReplySyntax
from llamaserve.core.errors import CatalogError, InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Ending, Prompt
from llamaserve.core.model.info import ModelInfo, VocabularyInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.pictures import MEDIA_MARKER, Picture
from llamaserve.core.requests import ChatRequest, CompletionRequest, TextRequest

PROBING_SECONDS = 5
_SOUGHT = 24  # characters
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
    shape: ReplyShape
    visible_tokens: frozenset[int] = frozenset()
    notices: tuple[Notice, ...] = ()
    stop: tuple[str, ...] = ()  # the entry's stop strings


class ChatFormat:
    def __init__(self, spec: ModelSpec, info: ModelInfo) -> None:
        self._vocabulary = info.vocabulary
        self._spec = spec
        self._source = choose_template(spec, info)
        self.template_source = self._source.text
        self.template_origin = self._source.origin
        self.notices: tuple[Notice, ...] = (_BASE_MODEL,) if self._source.is_guess and info.kind == "chat" else ()
        self._fault = self._source.fault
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
        if self._fault:
            self.notices = (Notice("broken_template", self._fault),)
        self.thinks = self._chat.syntax.channels is not None
        self._reply_notices = self.notices
        stops = [stop for stop in spec.stop if stop]
        in_replies = self._chat.reply_markers | self._tools.reply_markers
        if ignored := [stop for stop in stops if is_part_of_reply(stop, in_replies, info.vocabulary)]:
            stops = [stop for stop in stops if stop not in ignored]
            self.notices += (_ignored_stops(ignored, spec),)
        self.end_markers = find_end_markers(spec, info.vocabulary, [self._chat.turns, self._tools.turns], stops)
        self._ending = ending(self.end_markers)
        self._stop_strings = tuple(marker.text for marker in self.end_markers if marker.is_stop_string)

    def prepare(self, request: TextRequest) -> RenderedRequest:
        """The result's `notices` are all that concern this request: its own, the model's and the template's."""
        if isinstance(request, ChatRequest):
            return self._prepare_chat(request)
        if isinstance(request, CompletionRequest):
            prompts = tuple(Prompt(tuple(self._chat.guard.as_written(parts))) for parts in request.prompts)
        else:
            prompts = (infill_prompt(request, self._vocabulary, self._chat.guard),)
        no_words = replace(self._ending, line_starts=())  # they end a turn of a transcript, and this is none
        constraint = answer_constraint(request)
        shape = ReplyShape(
            grammar=constraint.grammar, checked_schema=request.schema if constraint.checks_answer else None
        )
        notices = (*request.notices, *constraint.notices)
        return RenderedRequest(prompts, no_words, shape, notices=notices, stop=self._stop_strings)

    def prompt_text(self, rendered: RenderedRequest) -> str:
        """All that the model reads of a conversation before it chooses a token."""
        names = {token.id: token.text for token in self._vocabulary.special.values()}
        parts = (names[part] if isinstance(part, int) else part for part in rendered.prompts[0].parts)
        thinking = rendered.shape.thinking
        closer = thinking.closer if thinking and thinking.starts_inside and thinking.budget == 0 else ""
        texts = (MEDIA_MARKER if isinstance(part, Picture) else part for part in parts)
        return "".join(text if isinstance(text, str) else text.text for text in texts) + closer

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
        request = with_presets(request, self._spec)
        uses_tools = request.tools or any(message.calls for message in request.messages)
        rendered = (self._tools if uses_tools else self._chat).prompt(request, self._ending)
        return replace(rendered, notices=(*rendered.notices, *self._reply_notices), stop=self._stop_strings)


def _ignored_stops(stops: list[str], spec: ModelSpec) -> Notice:
    return Notice(
        "stop_ignored",
        f"{spec.origins.get('stop', 'catalog')}: `stop` has {', '.join(map(repr, stops)):.200}, which this model "
        "writes inside its replies. Those do not end a reply.",
    )


class Prompter:
    """One template, and all that probing it has shown."""

    def __init__(self, source: str, vocabulary: VocabularyInfo) -> None:
        """Raises InvalidRequest for a template that no request could use."""
        self._bos, eos = (token.text if token else "" for token in (vocabulary.bos, vocabulary.eos))
        self.template = Template(source, self._bos, eos)
        self._words = set(re.findall(r"\w+", source))
        self._renderer = Renderer(self.template)
        with self.template.total_time_limit(PROBING_SECONDS):
            self._check_that_it_shows_messages()
            self.turns = find_turn_markers(self._renderer, vocabulary)
            self.syntax = ReplySyntax(self._renderer, vocabulary)
            self._user_lead = self._find_user_lead()
        channels = self.syntax.channels
        tags = (channels.opener, channels.closer) if channels and not channels.lead else ()
        self.reply_markers = self.turns.inside | self.syntax.markers
        self.guard = MarkerGuard(vocabulary, self.turns, tags)
        controls = (token for token in vocabulary.special.values() if token.type == "control" and token.text)
        needed = "\0".join(self.syntax.markers)
        self.visible_tokens = frozenset(token.id for token in controls if token.text in needed)

    def prompt(self, request: ChatRequest, ending: Ending) -> RenderedRequest:
        numbered, number = self.guard.number(request)
        adapted = self.syntax.adapt(numbered)
        text = self._one_bos(self._render(adapted))
        shape, gaps = self.syntax.expect(request, text.replace(number, ""))
        if self.turns.pads_answer and not request.continue_last and not (request.gbnf or request.regex):
            shape = replace(shape, is_padded=True)
        parts, lost = with_pictures(self.guard.split(text, number), request.messages)
        prompt = Prompt(tuple(parts), preamble=self._preamble(text.replace(number, ""), request))
        notices = (*adapted.notices, *gaps, *lost, *self._unread_variables(request))
        return RenderedRequest((prompt,), ending, shape, self.visible_tokens - ending.tokens, notices)

    def _render(self, request: ChatRequest) -> str:
        messages, tools, variables = request.messages, request.tools, request.template_variables
        if not request.continue_last:
            return self._renderer.render_whole(messages, tools, open_reply=request.opens_reply, variables=variables)
        text = self._renderer.render_unfinished(messages, tools, variables=variables)
        last = messages[-1]
        if not last.content and not text.rstrip().endswith(last.reasoning.strip()):
            return self.syntax.with_open_reasoning(text, last.reasoning)
        return text

    def _find_user_lead(self) -> str:
        """The last of what the template writes before the first user's text."""
        try:
            before, _, _ = self._renderer.render([SYSTEM, USER]).partition(USER.content)
        except TemplateFailed:
            return ""
        return before.rpartition(SYSTEM.content)[2][-_SOUGHT:]

    def _preamble(self, text: str, request: ChatRequest) -> int:
        """A hint for the worker's checkpoints, so a wrong one costs only time."""
        asked = next((message.content for message in request.messages if message.role == "user"), "")
        found = (text.find(self._user_lead + start[:_SOUGHT]) for start in (asked, asked.strip()))
        start = next((start + len(self._user_lead) for start in found if start >= 0), 0)
        return len(text[:start].encode(errors="replace"))

    def _unread_variables(self, request: ChatRequest) -> list[Notice]:
        # The thinking switch works whatever the template reads, and has a notice of its own.
        unread = sorted(request.template_variables.keys() - self._words - {"enable_thinking", "thinking"})
        message = f"The chat template does not read these `chat_template_kwargs`: {', '.join(unread):.200}."
        return [Notice("unused_template_variables", message)] if unread else []

    def _one_bos(self, text: str) -> str:
        """The tokenizer adds none to a prompt that starts with one, so blanks and repeats in front have to go."""
        rest = text.lstrip()
        if not self._bos or not rest.startswith(self._bos):
            return text
        return rest.removeprefix(self._bos) if rest.startswith(self._bos * 2) else rest

    def _check_that_it_shows_messages(self) -> None:
        try:
            shown = self._renderer.render([USER])
        except TemplateFailed:
            return  # it may need variables that only a request has
        if USER.content.lower() not in shown.lower():
            raise TemplateFailed("The chat template leaves out the user's message.")
