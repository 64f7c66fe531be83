"""What a catalog entry adds to a conversation that does not bring its own."""

from dataclasses import replace

from llamaserve.chat.rendering.history import SYSTEM_ROLES, leading_system_messages
from llamaserve.chat.syntax import THINKING_SWITCHES, wants_thinking
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, Message


def apply_presets(request: ChatRequest, spec: ModelSpec) -> ChatRequest:
    """Returns the request with the entry's system prompt, examples and defaults. The request's own settings win."""
    request = _apply_default_thinking(request, spec)
    defaults = spec.template_vars
    if wants_thinking(request) is not None:
        overruled = THINKING_SWITCHES if request.reasoning_effort is None else (*THINKING_SWITCHES, "reasoning_effort")
        defaults = {name: value for name, value in defaults.items() if name not in overruled}
    return replace(
        request,
        messages=_add_system_and_examples(request.messages, spec),
        template_variables={**defaults, **request.template_variables},
        loop_guard=spec.loop_guard if request.loop_guard is None else request.loop_guard,
    )


def _add_system_and_examples(messages: tuple[Message, ...], spec: ModelSpec) -> tuple[Message, ...]:
    if spec.system:
        # Apps send their system prompt's box even when nothing is in it.
        messages = tuple(m for m in messages if m.role not in SYSTEM_ROLES or m.content.strip())
    leading = leading_system_messages(messages)
    rest = messages[len(leading) :]
    if spec.system and not any(message.role in SYSTEM_ROLES for message in messages):
        leading = [Message("system", spec.system)]
    return *leading, *spec.examples, *rest


def _apply_default_thinking(request: ChatRequest, spec: ModelSpec) -> ChatRequest:
    request_decides = wants_thinking(request) is not None or "reasoning_effort" in request.template_variables
    if spec.thinking is None or request_decides:
        return request
    if isinstance(spec.thinking, int):
        return replace(request, reasoning_budget=spec.thinking)
    if spec.thinking in ("on", "off"):
        switch = {"enable_thinking": spec.thinking == "on"}
        return replace(request, template_variables={**request.template_variables, **switch})
    return replace(request, reasoning_effort=spec.thinking)
