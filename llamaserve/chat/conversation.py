"""Renders a conversation, adapted to what its template turns out to take."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from llamaserve.chat import history
from llamaserve.chat.habits import Habits, tool_entry
from llamaserve.chat.probing import find_habits
from llamaserve.chat.template import Template, TemplateFailed
from llamaserve.core.requests import Message, Tool

# What is left to try when a template refuses a conversation of a shape that no probe had.
_STRICT = frozenset[history.Step](
    {history.developer_as_system, history.one_system, history.fold_late_system}
    | {history.merge_repeats, history.user_first}
)
_AS_TEXT = frozenset[history.Step]({history.calls_as_text, history.results_as_text})


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template = template

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        open_reply: bool = True,
        variables: Mapping[str, Any] = MappingProxyType({}),
        shield: Callable[[Any], Any] = lambda value: value,
    ) -> str:
        """`shield` may change every value on its way into the template. Raises InvalidRequest."""

        def attempt(habits: Habits) -> str:
            return self._render(habits, messages, tools, open_reply, variables, shield)

        habits = self._habits_with_tools if tools else self._habits
        try:
            return attempt(habits)
        except TemplateFailed as refusal:
            for more in (_STRICT, _STRICT | _AS_TEXT):
                with suppress(TemplateFailed):
                    return attempt(replace(habits, steps=habits.steps | more))
            raise refusal

    @cached_property
    def _habits(self) -> Habits:
        return find_habits(self._render, self.template.source, with_tools=False)

    @cached_property
    def _habits_with_tools(self) -> Habits:
        return find_habits(self._render, self.template.source, with_tools=True)

    def _render(
        self,
        habits: Habits,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        open_reply: bool = True,
        variables: Mapping[str, Any] = MappingProxyType({}),
        shield: Callable[[Any], Any] = lambda value: value,
    ) -> str:
        own = {"tools": [tool_entry(tool) for tool in tools] or None, "add_generation_prompt": open_reply}
        return self.template.render(shield(habits.messages(messages)), **shield({**variables, **own}))
