"""llama.cpp's fields for a model's thinking, which chat completions, Responses and Messages all take."""

from pydantic import AliasChoices, Field

from llamaserve.api.body import Body
from llamaserve.api.encoding import Json

_BUDGET_NAMES = AliasChoices("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens")


class ThinkingFields(Body):
    reasoning_budget: int = Field(
        -1, ge=-1, validation_alias=_BUDGET_NAMES, description="The most tokens of thinking. -1 sets no limit."
    )
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = Field({})

    def thinking_over(self, effort: str | None, budget: int = -1, enabled: bool | None = None) -> Json:
        """Arguments for a `ChatRequest`. These fields win over what the dialect's own ask for."""
        budget = self.reasoning_budget if self.reasoning_budget >= 0 else budget
        enabled = enabled if self.enable_thinking is None else self.enable_thinking
        return {
            "reasoning_effort": effort,
            "reasoning_budget": budget if budget >= 0 else None,
            "template_variables": ({} if enabled is None else {"enable_thinking": enabled}) | self.chat_template_kwargs,
        }
