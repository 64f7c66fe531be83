"""Levels of reasoning effort. Apps offer OpenAI's, and a template may refuse all but its own."""

from typing import get_args

from llamaserve.chat.rendering.probing import USER
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import TemplateFailed
from llamaserve.core.model.spec import Effort

LEVELS: tuple[str, ...] = get_args(Effort)


def find_levels(renderer: Renderer) -> tuple[str, ...]:
    def is_taken(level: str) -> bool:
        try:
            return bool(renderer.render([USER], variables={"reasoning_effort": level, "enable_thinking": True}))
        except TemplateFailed:
            return False

    return tuple(filter(is_taken, LEVELS)) if "reasoning_effort" in renderer.template.source else LEVELS


def nearest_level(wanted: object, taken: tuple[str, ...]) -> object:
    """Of two that are as near, the higher."""
    if not isinstance(wanted, str) or wanted not in LEVELS or not taken:
        return wanted
    return min(reversed(taken), key=lambda level: abs(LEVELS.index(level) - LEVELS.index(wanted)))
