"""One template, and all that probing it has shown."""

import re
from collections.abc import Callable
from functools import partial

from llamaserve.chat.markers.guard import MarkerGuard
from llamaserve.chat.markers.turn_markers import find_turn_markers
from llamaserve.chat.parsing.parser import ReplyParser
from llamaserve.chat.rendering.probing import USER
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.template import Template, TemplateFailed
from llamaserve.chat.syntax import Expectation, ReplySyntax
from llamaserve.core.events import Delta, Notice
from llamaserve.core.jobs import Prompt
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.requests import ChatRequest

PROBING_SECONDS = 5


class Prompter:
    def __init__(self, source: str, vocabulary: VocabularyInfo) -> None:
        """Raises InvalidRequest for a template that no request could use."""
        self._bos, eos = (token.text if token else "" for token in (vocabulary.bos, vocabulary.eos))
        self.template = Template(source, self._bos, eos)
        self._words = set(re.findall(r"\w+", source))
        self._renderer = Renderer(self.template)
        with self.template.within(PROBING_SECONDS):
            self._check_that_it_shows_messages()
            self.turns = find_turn_markers(self._renderer, vocabulary)
            self.syntax = ReplySyntax(self._renderer, vocabulary)
        self.guard = MarkerGuard(vocabulary, self.turns)
        controls = (token for token in vocabulary.special.values() if token.type == "control" and token.text)
        needed = "\0".join(self.syntax.markers)
        self.visible_tokens = frozenset(token.id for token in controls if token.text in needed)

    def prompt(self, request: ChatRequest) -> tuple[Prompt, Expectation, tuple[Notice, ...]]:
        numbered, number = self.guard.number(request)
        adapted = self.syntax.adapt(numbered)
        render = self._renderer.render_unfinished if request.continue_last else self._renderer.render
        text = self._one_bos(render(adapted.messages, adapted.tools, variables=adapted.template_variables))
        expected = self.syntax.expect(request, text.replace(number, ""))
        return Prompt(self.guard.split(text, number)), expected, (*adapted.notices, *self._unread_variables(request))

    def parser(self, request: ChatRequest, expected: Expectation) -> Callable[[int], ReplyParser]:
        if self.turns.pads_answer and not request.continue_last and not request.gbnf:
            return partial(_Unpadding, expected.shape)
        return expected.new_parser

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


class _Unpadding(ReplyParser):
    """Drops the space that a reply starts with, which belongs to the template."""

    _started = False

    def feed(self, text: str) -> list[Delta]:
        if text and not self._started:
            self._started, text = True, text.removeprefix(" ")
        return super().feed(text)
