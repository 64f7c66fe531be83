"""Every server's fields for a model's thinking. Chat completions, Responses and Messages each take them all."""

from dataclasses import replace

from pydantic import AliasChoices, Field, model_validator

from llamaserve.api.encoding import Json, without_nulls
from llamaserve.api.fields.body import Body
from llamaserve.core.requests import ChatRequest

_BUDGET_NAMES = AliasChoices("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget")
_ON_OFF = {"enabled": True, "on": True, "true": True, "disabled": False, "off": False, "false": False}


class Thinking(Body):
    """Anthropic's `thinking`, OpenAI's and OpenRouter's `reasoning`, and Ollama's `think`."""

    synonyms = {"max_tokens": "budget_tokens"}
    unsupported = {"summary": ("auto",)}

    type: str = Field("auto", description="`enabled`, `adaptive` or `disabled`. Any other leaves it to the model.")
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int = Field(-1, ge=-1)
    display: str = Field("", description="`omitted` keeps the thinking out of the reply.")
    exclude: bool = False

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, given: object) -> object:
        """Reads a bare boolean or word, such as `true` or `high`, as a type or an effort."""
        if not isinstance(given, bool | str):
            return given
        word = str(given).lower()
        return {"type": word} if word in (*_ON_OFF, "auto", "adaptive") else {"effort": word}

    @property
    def is_on(self) -> bool | None:
        return _ON_OFF.get(self.type) if self.enabled is None else self.enabled


class ThinkingFields(Body):
    reasoning_budget: int = Field(
        -1, ge=-1, validation_alias=_BUDGET_NAMES, description="The most tokens of thinking. -1 sets no limit."
    )
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    reasoning: Thinking = Field(default_factory=Thinking)
    thinking: Thinking = Field(default_factory=Thinking)
    think: Thinking = Field(default_factory=Thinking)
    chat_template_kwargs: Json = Field({})

    def apply_thinking(self, request: ChatRequest, effort: str | None = None) -> ChatRequest:
        """Returns the request with its thinking settings. Top-level fields win over those inside an object."""
        forms = self.reasoning, self.thinking, self.think
        switches = self.enable_thinking, *(form.is_on for form in forms)
        budgets = self.reasoning_budget, *(form.budget_tokens for form in forms)
        is_on = next((switch for switch in switches if switch is not None), None)
        effort = next(filter(None, (self.reasoning_effort, effort, *(form.effort for form in forms))), None)
        budget = next((budget for budget in budgets if budget >= 0), None)
        # An effort or a budget says by itself whether to think, and `none` or 0 wins over `adaptive`.
        if any(form.type == "adaptive" for form in forms) and (is_on, effort, budget) == (None, None, None):
            is_on = True
        return replace(
            request,
            reasoning_effort=effort,
            reasoning_budget=budget,
            shows_reasoning=self.include_reasoning and not any(f.exclude or f.display == "omitted" for f in forms),
            template_variables=without_nulls({"enable_thinking": is_on}) | self.chat_template_kwargs,
        )
