"""What a catalog entry adds to a conversation that does not bring its own."""

from dataclasses import replace

from llamaserve.chat.rendering.history import INSTRUCTING
from llamaserve.chat.syntax import SWITCHES, wants_thinking
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, Message


def with_presets(request: ChatRequest, spec: ModelSpec) -> ChatRequest:
    request = _with_thinking(request, spec)
    defaults = spec.template_vars
    if wants_thinking(request) is not None:
        overruled = (*SWITCHES, *["reasoning_effort"] * (request.reasoning_effort is not None))
        defaults = {name: value for name, value in defaults.items() if name not in overruled}
    return replace(
        request,
        messages=_with_opening(request.messages, spec),
        template_variables={**defaults, **request.template_variables},
        loop_guard=spec.loop_guard if request.loop_guard is None else request.loop_guard,
    )


def _with_opening(messages: tuple[Message, ...], spec: ModelSpec) -> tuple[Message, ...]:
    if spec.system:
        # Apps send their system prompt's box even when nothing is in it.
        messages = tuple(m for m in messages if m.role not in INSTRUCTING or m.content.strip())
    is_instruction = [message.role in INSTRUCTING for message in messages]
    start = [*is_instruction, False].index(False)
    system = [Message("system", spec.system)] if spec.system and not any(is_instruction) else []
    return *system, *messages[:start], *spec.examples, *messages[start:]


def _with_thinking(request: ChatRequest, spec: ModelSpec) -> ChatRequest:
    says_so = wants_thinking(request) is not None or "reasoning_effort" in request.template_variables
    if spec.thinking is None or says_so:
        return request
    if isinstance(spec.thinking, int):
        return replace(request, reasoning_budget=spec.thinking)
    if spec.thinking in ("on", "off"):
        return replace(request, template_variables={**request.template_variables, SWITCHES[0]: spec.thinking == "on"})
    return replace(request, reasoning_effort=spec.thinking)
