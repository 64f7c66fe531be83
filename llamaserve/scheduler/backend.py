"""What the scheduler needs from a model. `llama/` provides it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import TokenLogprob
from llamaserve.scheduler.tokens import AdapterSet, Media

State = bytes | memoryview  # opaque, as the backend saved it


@dataclass(frozen=True, slots=True)
class MediaRows:
    """What a span has in place of tokens: the rows of `media` from `first` on."""

    media: Media
    encoded: Any  # opaque, as the projector made it
    first: int


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens to append to one slot. The last `rows` of them get logits."""

    slot: int
    start: int  # the position of the first token, or of the picture
    tokens: list[int]
    rows: int
    picture: MediaRows | None = None  # such a span is alone in its step


class Backend(Protocol):
    """Slots that share one pool of `context` cells."""

    context: int
    slots: int
    max_batch: int
    max_rows: int
    max_rollback: int  # how many tokens of its last step a slot can take back; 0 for a recurrent model
    keeps_all: bool  # can go back to any length and share cells; a sliding-window or recurrent model can't

    def decode(self, spans: list[Span]) -> float | None:
        """Returns the seconds taken, or None, with nothing changed, when the pool is full."""

    def use_adapters(self, adapters: AdapterSet) -> None:
        """For all slots, from the next step on. A change makes that step slower."""

    def can_truncate(self, slot: int, length: int) -> bool: ...

    def truncate(self, slot: int, length: int) -> None: ...

    def share(self, source: int, target: int, length: int) -> None:
        """Unless the model `keeps_all`, a partial state must be restored to the target next."""

    def save_before_drafts(self, slot: int) -> float:
        """For a model with no `max_rollback`. Returns the seconds taken."""

    def undo_step(self, slot: int, length: int) -> None:
        """Goes back to what `save_before_drafts` saved, which was `length` long."""

    def state_size(self, slot: int) -> int: ...

    def save(self, slot: int, *, partial: bool = False) -> State:
        """A partial state holds only what `truncate` can't bring back."""

    def restore(self, slot: int, state: State, *, partial: bool = False) -> bool: ...


class Sampler(Protocol):
    """Chooses one reply's tokens, within its grammar."""

    @property
    def complete(self) -> bool:
        """The grammar allows nothing more."""

    @property
    def in_call(self) -> bool:
        """The reply is inside a tool call."""

    def forced(self) -> int | None:
        """The next token, when the grammar leaves no choice."""

    def forced_text(self) -> str:
        """Text that must come next, though the model may choose its tokens."""

    def allows(self, tokens: list[int]) -> int:
        """How many of these the grammar would take next."""

    def choose(self, row: int, imposed: int | None) -> tuple[int, TokenLogprob | None]:
        """Takes `imposed`, or else samples from this row of the last step's logits."""

    def impose(self, token: int) -> None: ...

    def guesser(self) -> Callable[[Any], int]:
        """Picks a draft's tokens, one a call, from a draft model's logits, as this sampler would from the model's."""


class Spelling(Protocol):
    def piece(self, token: int) -> bytes: ...

    def is_control(self, token: int) -> bool: ...

    def spell(self, text: str) -> list[int]:
        """Tokens for text that continues a reply."""


class Pictures(Protocol):
    """One prompt's pictures, which are encoded beside the steps."""

    def encode_from(self, length: int) -> None:
        """Asks for those that lie past the first `length` tokens."""

    @property
    def is_encoding(self) -> bool: ...

    @property
    def error(self) -> LlamaserveError | None: ...

    def encoded(self, media: Media) -> Any: ...

    def cancel(self) -> None: ...
