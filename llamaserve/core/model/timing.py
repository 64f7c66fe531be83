"""How fast one engine, or one placement of a model's weights, ran on this machine."""

import math
from dataclasses import dataclass

# A turn of a chat, by which prompt speed and reply speed are weighed. Chosen by hand.
_PROMPT_TOKENS, _REPLY_TOKENS = 1000, 250


@dataclass(frozen=True)
class Timing:
    name: str  # of what was timed
    prompt: float = 0  # tokens a second
    reply: float = 0
    error: str | None = None  # why it gave no speeds

    @property
    def turn_seconds(self) -> float:
        """The seconds that a usual turn would take, or infinity if the run failed."""
        return math.inf if self.error else _PROMPT_TOKENS / self.prompt + _REPLY_TOKENS / self.reply

    def __str__(self) -> str:
        if self.error:
            return f"{self.name}: failed. {self.error}"
        return f"{self.name}: prompts at {self.prompt:.1f} and replies at {self.reply:.1f} tokens a second"
