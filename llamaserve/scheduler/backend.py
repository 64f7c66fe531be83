"""What the scheduler needs from a model. `llama/` and `worker/vision.py` implement these protocols."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import TokenLogprob
from llamaserve.scheduler.tokens import AdapterSet, Media

State = bytes | memoryview  # a slot's KV cache or recurrent state, as the backend saved it


@dataclass(frozen=True, slots=True)
class MediaRows:
    """The embeddings that a span has in place of tokens: the rows of `media` from `first` on."""

    media: Media
    encoded: Any  # opaque, as the projector made it
    first: int


@dataclass(frozen=True, slots=True)
class Span:
    """Tokens to append to one slot in one step. The last `n_logits` of them each get a row of logits."""

    slot: int
    start: int  # the position of the first token, or of the picture
    tokens: list[int]
    n_logits: int
    picture: MediaRows | None = None  # such a span is alone in its step

    @property
    def draft(self) -> list[int]:
        """The speculated tokens, which are those after the first token that gets logits."""
        return self.tokens[len(self.tokens) - self.n_logits + 1 :]


class Backend(Protocol):
    """A model whose slots (llama.cpp's sequence ids) share one KV cache of `context` cells."""

    context: int
    slots: int
    max_batch: int  # tokens in a step
    max_logits: int  # rows of logits in a step
    max_rollback: int  # how many tokens of its last step `truncate` can take back; 0 for a recurrent model
    has_full_attention: bool  # only then can a slot be truncated to any length, and share its cells outright

    def decode(self, spans: list[Span]) -> float | None:
        """Runs one step and returns its seconds. Returns None, with nothing changed, if the KV cache is exhausted."""

    def use_adapters(self, adapters: AdapterSet) -> None:
        """Applies these LoRA adapters to all slots from the next step on. A change makes that step slower."""

    def can_truncate(self, slot: int, length: int) -> bool: ...

    def truncate(self, slot: int, length: int) -> None: ...

    def share(self, source: int, target: int, length: int) -> None:
        """Gives `target` the first cells of `source`. Without full attention, restore a partial state to it next."""

    def save_before_drafts(self, slot: int) -> float:
        """Saves a recurrent state for `undo_step`, and returns the seconds taken."""

    def undo_step(self, slot: int, length: int) -> None:
        """Goes back to what `save_before_drafts` saved, when the slot was `length` long."""

    def state_size(self, slot: int) -> int: ...

    def save(self, slot: int, *, partial: bool = False) -> State:
        """Copies out a slot's state. A partial one holds only what `truncate` can't bring back."""

    def restore(self, slot: int, state: State, *, partial: bool = False) -> bool:
        """Copies a saved state in. Returns False, and leaves the slot empty, if it does not fit."""


class PhaseListener(Protocol):
    """Is told by `ReplyText` where a reply's reasoning begins and ends."""

    def reasoning_started(self) -> None: ...

    def reasoning_ended(self, answer_so_far: str) -> None: ...


class Sampler(PhaseListener, Protocol):
    """Chooses one reply's tokens, within its grammar."""

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows nothing more."""

    @property
    def in_call(self) -> bool:
        """Whether the reply is inside a tool call."""

    def forced_token(self) -> int | None:
        """Returns the next token if the grammar leaves no choice."""

    def forced_text(self) -> str:
        """Returns the text that must come next, though the model may choose how it is split into tokens."""

    def count_allowed(self, tokens: list[int]) -> int:
        """Returns how many of these tokens, from the first on, the grammar would allow next."""

    def sample(self, row: int, forced: int | None) -> tuple[int, TokenLogprob | None]:
        """Samples and accepts a token from this row of the last step's logits, or accepts `forced` in its place."""

    def force(self, token: int) -> None:
        """Accepts a token for which no logits were computed."""

    def draft_sampler(self) -> Callable[[Any], int]:
        """Returns a function that samples a draft, a token a call, from a drafter's logits, as this sampler would."""


class Tokenizer(Protocol):
    def piece(self, token: int) -> bytes:
        """Detokenizes one token."""

    def is_control(self, token: int) -> bool: ...

    def tokenize_continuation(self, text: str) -> list[int]:
        """Tokenizes text that continues other text."""


class Pictures(Protocol):
    """One prompt's pictures, which another thread encodes while steps go on."""

    def encode_from(self, length: int) -> None:
        """Starts to encode the pictures that lie past the first `length` tokens."""

    @property
    def is_encoding(self) -> bool: ...

    @property
    def error(self) -> LlamaserveError | None: ...

    def encoded(self, media: Media) -> Any: ...

    def cancel(self) -> None: ...
