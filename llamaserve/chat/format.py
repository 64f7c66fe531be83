"""How to prompt one model, and how its replies end."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamaserve.chat.grammars.replies import answer_constraint
from llamaserve.chat.infill import infill_prompt
from llamaserve.chat.markers.end_markers import build_ending, find_end_markers, is_part_of_reply
from llamaserve.chat.markers.guard import MarkerGuard, Part
from llamaserve.chat.markers.turn_markers import MarkerProbe
from llamaserve.chat.parsing.parser import ReplyShape
from llamaserve.chat.presets import apply_presets
from llamaserve.chat.rendering.probing import SYSTEM, USER
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import Template, TemplateFailed
from llamaserve.chat.rendering.sources import BUILT_INS, builtin_template, choose_template
from llamaserve.chat.syntax import ReplySyntax
from llamaserve.core.errors import CatalogError, InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Ending, Prompt
from llamaserve.core.model.info import ModelInfo, VocabularyInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.pictures import MEDIA_MARKER, Picture
from llamaserve.core.requests import ChatRequest, CompletionRequest, Message, TextRequest

PROBING_SECONDS = 5  # of CPU time, for all of a template's probes together; chosen by hand
_SEARCH_LENGTH = 24  # characters that are enough to find a place in a prompt; chosen by hand
_FIX = f"Set `template:` in the model's catalog entry to a Jinja file, or to one of {BUILT_INS}."
_BASE_MODEL = Notice(
    "base_model",
    "This file has no chat template, so it looks like a base model, which only continues text. It gets a plain "
    "transcript, and its answers may be poor. Use an instruct version of the model. If this is an old instruct "
    f"model, set `template:` in its catalog entry to one of {BUILT_INS}.",
)


@dataclass(frozen=True)
class RenderedRequest:
    """A request's prompts, with all that is needed to end and to parse its replies."""

    prompts: tuple[Prompt, ...]
    ending: Ending
    shape: ReplyShape
    visible_tokens: frozenset[int] = frozenset()  # control tokens whose text the parser needs
    notices: tuple[Notice, ...] = ()
    stop: tuple[str, ...] = ()  # the entry's stop strings


class ChatFormat:
    """Renders one model's requests. Building it probes the model's template, so it is kept for later requests."""

    def __init__(self, spec: ModelSpec, info: ModelInfo) -> None:
        self._vocabulary = info.vocabulary
        self._spec = spec
        self._source = choose_template(spec, info)
        self.template_source = self._source.text
        self.template_origin = self._source.origin
        self.notices: tuple[Notice, ...] = (_BASE_MODEL,) if self._source.is_guess and info.kind == "chat" else ()
        self._chat_error = self._source.error
        try:
            self._chat = PromptBuilder(self._source.text, info.vocabulary)
            self._tools = self._chat
            if self._source.for_tools:
                self._tools = PromptBuilder(self._source.for_tools, info.vocabulary)
        except InvalidRequest as error:
            if spec.template:
                raise CatalogError(f"{self.template_origin}: {error.message}") from None
            # Completions need no template, so the model still serves those.
            self._chat = self._tools = PromptBuilder(builtin_template("plain"), info.vocabulary)
            self._chat_error = f"{error.message} {_FIX}"
        if self._chat_error:
            self.notices = (Notice("broken_template", self._chat_error),)
        self.thinks = self._chat.syntax.channels is not None
        self._reply_notices = self.notices
        in_replies = self._chat.reply_markers | self._tools.reply_markers
        ignored = [stop for stop in spec.stop if is_part_of_reply(stop, in_replies, info.vocabulary)]
        stops = [stop for stop in spec.stop if stop and stop not in ignored]
        if ignored:
            self.notices += (_ignored_stops_notice(ignored, spec),)
        self.end_markers = find_end_markers(spec, info.vocabulary, [self._chat.turns, self._tools.turns], stops)
        self._ending = build_ending(self.end_markers)
        self._stop_strings = tuple(marker.text for marker in self.end_markers if marker.is_stop_string)

    def prepare(self, request: TextRequest) -> RenderedRequest:
        """Renders a request. The result has all notices that concern it: its own, the model's and the template's."""
        if isinstance(request, ChatRequest):
            return self._prepare_chat(request)
        if isinstance(request, CompletionRequest):
            prompts = tuple(Prompt(tuple(self._chat.guard.as_written(parts))) for parts in request.prompts)
        else:
            prompts = (infill_prompt(request, self._vocabulary, self._chat.guard),)
        ending = replace(self._ending, line_starts=())  # words such as "User:" end only a chat turn
        constraint = answer_constraint(request)
        shape = ReplyShape(grammar=constraint.grammar, checked_schema=constraint.checked_schema)
        notices = (*request.notices, *constraint.notices)
        return RenderedRequest(prompts, ending, shape, notices=notices, stop=self._stop_strings)

    def prompt_text(self, rendered: RenderedRequest) -> str:
        """Returns a rendered conversation as text: all that the model reads before it samples a token."""
        names = {token.id: token.text for token in self._vocabulary.special.values()}
        texts = []
        for part in rendered.prompts[0].parts:
            if isinstance(part, int):
                texts.append(names[part])
            elif isinstance(part, Picture):
                texts.append(MEDIA_MARKER)
            else:
                texts.append(part if isinstance(part, str) else part.text)
        thinking = rendered.shape.thinking
        if thinking and thinking.starts_inside and thinking.budget == 0:
            texts.append(thinking.closer)  # the worker writes it at once
        return "".join(texts)

    def empty_reply(self) -> Notice:
        """Returns a notice that names the likely cause of a reply that ended at once."""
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
        if self._chat_error:
            raise InvalidRequest(self._chat_error, "model")
        request = apply_presets(request, self._spec)
        uses_tools = request.tools or any(message.calls for message in request.messages)
        builder = self._tools if uses_tools else self._chat
        rendered = builder.build(request, self._ending)
        return replace(rendered, notices=(*rendered.notices, *self._reply_notices), stop=self._stop_strings)


def _ignored_stops_notice(stops: list[str], spec: ModelSpec) -> Notice:
    return Notice(
        "stop_ignored",
        f"{spec.origins.get('stop', 'catalog')}: `stop` has {', '.join(map(repr, stops)):.200}, which this model "
        "writes inside its replies. Those do not end a reply.",
    )


class PromptBuilder:
    """Builds chat prompts with one template, using what probing that template has shown."""

    def __init__(self, source: str, vocabulary: VocabularyInfo) -> None:
        """Raises InvalidRequest for a template that no request could use."""
        self._bos = vocabulary.bos.text if vocabulary.bos else ""
        eos = vocabulary.eos.text if vocabulary.eos else ""
        template = Template(source, self._bos, eos)
        self._source_words = set(re.findall(r"\w+", source))
        self._renderer = Renderer(template)
        template.seconds_left = PROBING_SECONDS
        self._check_that_it_shows_messages()
        self.turns = MarkerProbe(self._renderer, vocabulary).run()
        self.syntax = ReplySyntax(self._renderer, vocabulary)
        before_user, _, _ = self._renderer.try_render([SYSTEM, USER]).partition(USER.content)
        self._user_prefix = before_user.rpartition(SYSTEM.content)[2][-_SEARCH_LENGTH:]
        template.seconds_left = math.inf
        channels = self.syntax.channels
        tags = (channels.opener, channels.closer) if channels and not channels.lead else ()
        self.reply_markers = self.turns.inside | self.syntax.markers
        self.guard = MarkerGuard(vocabulary, self.turns, tags)
        controls = (token for token in vocabulary.special.values() if token.type == "control" and token.text)
        needed = "\0".join(self.syntax.markers)
        self.visible_tokens = frozenset(token.id for token in controls if token.text in needed)

    def build(self, request: ChatRequest, ending: Ending) -> RenderedRequest:
        """Renders a conversation, keeping the markers in its messages as text, and works out its reply's shape."""
        tagged, nonce = self.guard.insert_nonce(request)
        adapted = self.syntax.adapt(tagged)
        tagged_text = self._normalize_bos(self.syntax.reopen_reasoning(adapted, self._renderer.render(adapted)))
        text = tagged_text.replace(nonce, "")
        shape, grammar_notices = self.syntax.reply_shape(request, text)
        if self.turns.pads_answer and not request.continue_last and not (request.gbnf or request.regex):
            shape = replace(shape, is_padded=True)
        parts, picture_notices = _place_pictures(self.guard.split(tagged_text, nonce), request.messages)
        prompt = Prompt(
            tuple(parts), preamble=self._preamble_bytes(text, request), system_start=_system_start(text, request)
        )
        notices = (*adapted.notices, *grammar_notices, *picture_notices, *self._unused_variable_notices(request))
        return RenderedRequest((prompt,), ending, shape, self.visible_tokens - ending.tokens, notices)

    def _preamble_bytes(self, text: str, request: ChatRequest) -> int:
        """Returns the size of the prompt before the first user message, or 0 if that message is not found.

        The worker saves a checkpoint there, so a wrong answer costs only time.
        """
        question = next((message.content for message in request.messages if message.role == "user"), "")
        for spelling in (question, question.strip()):
            start = text.find(self._user_prefix + spelling[:_SEARCH_LENGTH])
            if start >= 0:
                return len(text[: start + len(self._user_prefix)].encode(errors="replace"))
        return 0

    def _unused_variable_notices(self, request: ChatRequest) -> list[Notice]:
        # The thinking switch works whatever the template reads, and has a notice of its own.
        unread = sorted(request.template_variables.keys() - self._source_words - {"enable_thinking", "thinking"})
        message = f"The chat template does not read these `chat_template_kwargs`: {', '.join(unread):.200}."
        return [Notice("unused_template_variables", message)] if unread else []

    def _normalize_bos(self, text: str) -> str:
        """Removes blanks or a second BOS in front of the BOS. The tokenizer adds its own unless one comes first."""
        rest = text.lstrip()
        if not self._bos or not rest.startswith(self._bos):
            return text
        return rest.removeprefix(self._bos) if rest.startswith(self._bos * 2) else rest

    def _check_that_it_shows_messages(self) -> None:
        try:
            shown = self._renderer.render_unchecked([USER])
        except TemplateFailed:
            return  # it may need variables that only a request has
        if USER.content.lower() not in shown.lower():
            raise TemplateFailed("The chat template leaves out the user's message.")


def _system_start(text: str, request: ChatRequest) -> int:
    """Returns the size of the prompt before its system text, or 0 if it has none. This too only places checkpoints."""
    system = next((message.content for message in request.messages if message.role in ("system", "developer")), "")
    start = text.find(system.strip()[: 4 * _SEARCH_LENGTH])  # longer, since a tool's description may begin alike
    return len(text[: max(start, 0)].encode(errors="replace"))


def _place_pictures(parts: Sequence[Part], messages: Sequence[Message]) -> tuple[list[Part], tuple[Notice, ...]]:
    """Replaces each picture's mark in the prompt with the picture. A notice counts those that the template left out."""
    pictures = {picture.mark: picture for message in messages for picture in message.pictures}
    if not pictures:
        return [*parts], ()
    marks = re.compile(f"({'|'.join(pictures)})")
    placed: list[Part] = []
    for part in parts:
        placed += [pictures.get(text, text) for text in marks.split(part) if text] if isinstance(part, str) else [part]
    lost = len(pictures) - len({part.mark for part in placed if isinstance(part, Picture)})
    message = f"The chat template left out {lost} of the {len(pictures)} pictures, with the text around them."
    return placed, (Notice("ignored_content", message),) if lost else ()
