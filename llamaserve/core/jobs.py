"""One reply as the worker sees it: a `Job` goes down, and `Output`s come up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import StopCause, TokenLogprob, Usage
from llamaserve.core.requests import JsonSchema
from llamaserve.core.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Verbatim:
    """Text that is spelled with ordinary tokens, even when it is a marker's name."""

    text: str


@dataclass(frozen=True, slots=True)
class Prompt:
    parts: tuple[str | int | Verbatim, ...]  # a str may hold control tokens; an int is a token id
    add_bos: bool = True  # start with one BOS where the vocabulary asks for it, unless the parts already do
    add_eos: bool = False  # end with EOS or SEP where the vocabulary asks for it


@dataclass(frozen=True, slots=True)
class Ending:
    """How this model ends a turn."""

    tokens: frozenset[int] = frozenset()
    texts: tuple[str, ...] = ()  # markers that the vocabulary lacks or mistypes
    line_starts: tuple[str, ...] = ()  # plain words, which count only at the start of a line


@dataclass(frozen=True, slots=True)
class ThinkingBlock:
    """A block of reasoning at the start of the reply. Stop strings and grammars wait for its end."""

    opener: str
    closer: str
    starts_inside: bool = False
    budget: int | None = None  # tokens


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the answer must be: `gbnf`, or else llguidance's `lark`, where `@name` is one of the `schemas`."""

    lark: str = ""
    schemas: Mapping[str, JsonSchema] = field(default_factory=dict)
    gbnf: str = ""
    lead: str = ""  # text that the model writes before any answer, such as a channel header
    any_split: bool = False  # let the model choose the tokens of fixed text; slower, but it keeps its own markers


@dataclass(frozen=True, kw_only=True)
class Job:
    id: int
    prompt: Sequence[int]
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ending: Ending = field(default_factory=Ending)
    stop: tuple[str, ...] = ()
    loop_guard: bool = True
    thinking: ThinkingBlock | None = None
    grammar: Grammar | None = None
    visible_tokens: frozenset[int] = frozenset()  # control tokens that the parser needs; the others print nothing
    top_logprobs: int | None = None
    prediction: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Finish:
    cause: StopCause
    usage: Usage
    stop_string: str | None = None
    still_thinking: bool = False


@dataclass(frozen=True, slots=True)
class Output:
    """What one step added to one reply: whole characters, and no part of a stop string. The first is always sent."""

    job: int
    text: str
    logprobs: tuple[TokenLogprob, ...] = ()
    finish: Finish | None = None
    error: LlamaserveError | None = None  # ends the reply in place of a finish
