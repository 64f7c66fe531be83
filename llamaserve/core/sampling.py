from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

_MOST = 2**31 - 1  # the engine's integers have 32 bits


class Sampling(BaseModel):
    """How the next token is chosen. Only the fields that were given override a fallback."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(0.8, ge=0, le=1e6, description="Randomness; 0 always takes the likeliest token.")
    top_k: int = Field(40, ge=-1, le=_MOST, description="Keep this many of the likeliest tokens; 0 or -1 keeps all.")
    top_p: float = Field(0.95, ge=0, le=1, description="Keep the likeliest tokens up to this total probability.")
    min_p: float = Field(0.05, ge=0, le=1, description="Drop tokens below this share of the best one's probability.")
    typical_p: float = Field(1, ge=0, le=1, description="Locally typical sampling; 1 is off.")
    top_n_sigma: float = Field(
        -1, ge=-1, le=100, description="Keep logits this many deviations from the best; -1 is off."
    )
    presence_penalty: float = Field(0, ge=-2, le=2, description="Taken from each token that the reply already has.")
    frequency_penalty: float = Field(0, ge=-2, le=2, description="Taken once for each time the reply has the token.")
    repeat_penalty: float = Field(1, ge=0.01, le=10, description="Divides the logits of recent tokens; 1 is off.")
    repeat_last_n: int = Field(64, ge=-1, le=_MOST, description="How far back repeat_penalty looks; -1 is everything.")
    dry_multiplier: float = Field(0, ge=0, le=100, description="Strength of the DRY penalty on repeats; 0 is off.")
    dry_base: float = Field(1.75, ge=1, le=100, description="How fast DRY grows with the length of a repeat.")
    dry_allowed_length: int = Field(2, ge=0, le=_MOST, description="The longest repeat that DRY leaves alone.")
    dry_penalty_last_n: int = Field(-1, ge=-1, le=_MOST, description="How far back DRY looks; -1 is everything.")
    dry_sequence_breakers: tuple[str, ...] = Field(
        ("\n", ":", '"', "*"), max_length=64, description="Texts across which DRY sees no repeat."
    )
    xtc_probability: float = Field(0, ge=0, le=1, description="Chance of removing the top choices; 0 is off.")
    xtc_threshold: float = Field(0.1, ge=0, le=1, description="The probability that makes a token a top choice.")
    dynatemp_range: float = Field(0, ge=0, le=10, description="How far entropy may move the temperature; 0 is off.")
    dynatemp_exponent: float = Field(1, ge=0, le=10, description="Shape of the dynamic temperature's curve.")
    mirostat: Literal[0, 1, 2] = Field(0, description="Mirostat version, used in place of the filters; 0 is off.")
    mirostat_tau: float = Field(5, ge=0, le=100, description="Mirostat's target entropy.")
    mirostat_eta: float = Field(0.1, ge=0, le=10, description="Mirostat's learning rate.")

    def over(self, fallback: Self) -> Self:
        """Returns `fallback` with the fields that were given here in place of its own."""
        return fallback.model_copy(update={name: getattr(self, name) for name in self.model_fields_set})
