"""A request as the worker sees it: one job goes down, and `Output`s come up."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Encoded, Notice, StopCause, TokenLogprob, TokenProgress, Usage
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import EncodeRequest, JsonSchema
from llamaserve.core.sampling import Sampling

new_id = itertools.count(1).__next__  # for jobs and the pipe's requests alike


@dataclass(frozen=True, slots=True)
class Verbatim:
    """Text that is tokenized into ordinary tokens, even when it is a marker's name."""

    text: str


@dataclass(frozen=True, slots=True)
class Prompt:
    parts: tuple[str | int | Verbatim | Picture, ...]  # a str may hold control tokens; an int is a token id
    add_bos: bool = True  # start with one BOS where the vocabulary asks for it, unless the parts already do
    add_eos: bool = False  # end with EOS or SEP where the vocabulary asks for it
    preamble: int = 0  # how many of its bytes come before the first user's text, and so serve other chats too
    system_start: int = 0  # how many come before the system text, as the tools do in some templates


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
    starts_inside: bool = False  # the prompt ends with the opener
    budget: int | None = None  # tokens
    token: int | None = None  # the closer's first, where that is a marker. The same text in others closes nothing.
    lead: str = ""  # what the model writes before its answer, such as a channel header
    # The template's blanks and markers around the closer, which are forced with it when a budget is spent.
    before_closer: str = ""
    after_closer: str = ""


@dataclass(frozen=True, slots=True)
class Triggers:
    """Regular expressions for the text of an answer. Each ends its match where a tool call begins."""

    first: str
    later: str  # for the text that follows a call
    most: int | None = None  # the reply ends where one call more would begin


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the answer must be: `gbnf`, or else llguidance's `lark`, where `@name` is one of the `schemas`."""

    lark: str = ""
    schemas: Mapping[str, JsonSchema] = field(default_factory=dict)
    gbnf: str = ""
    lead: str = ""  # text that the model writes before any answer, such as a channel header
    written: str = ""  # the beginning of the answer, which is in the prompt
    is_calls: bool = False  # no token is forced then, so the model keeps its own markers, and stop strings wait
    triggers: Triggers | None = None  # with these the answer is free, and the grammar holds each call in it
    answer: "Grammar | None" = None  # what the model may write in place of calls
    prefers_answer: bool = False  # when the model's own token fits neither


@dataclass(frozen=True, slots=True)
class ScaledAdapter:
    path: Path
    digest: bytes  # changes with the file
    scale: float


@dataclass(frozen=True, kw_only=True)
class Job:
    """Text to generate. Each prompt gets `choices` replies, which are numbered in that order."""

    id: int = field(default_factory=new_id)
    prompts: tuple[Prompt, ...]
    choices: int = 1
    max_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None  # of each prompt's first choice; the others count up from it
    logit_bias: Mapping[int | str, float] = field(default_factory=dict)  # by id or by text
    ending: Ending = field(default_factory=Ending)
    stop: tuple[str, ...] = ()
    bad_words: tuple[str, ...] = ()
    loop_guard: bool = True
    thinking: ThinkingBlock | None = None
    grammar: Grammar | None = None
    visible_tokens: frozenset[int] = frozenset()  # control tokens that the parser needs; the others print nothing
    top_logprobs: int | None = None
    prediction: Prompt | None = None  # what the client expects the reply to be, for drafts
    adapters: tuple[ScaledAdapter, ...] = ()
    reports_progress: bool = False  # an output for each step of the prefill, and token counts with each later one
    reports_long_prefill: bool = False  # an output for each step of a long prefill

    @property
    def replies(self) -> int:
        return len(self.prompts) * self.choices


@dataclass(frozen=True)
class EncodeJob:
    """Texts to embed or rerank. Its one reply is a single output."""

    request: EncodeRequest
    adapters: tuple[ScaledAdapter, ...] = ()
    id: int = field(default_factory=new_id)
    replies: ClassVar[int] = 1


@dataclass(frozen=True, slots=True)
class Finish:
    """Why and how a reply ended."""

    cause: StopCause
    usage: Usage
    stop_string: str | None = None
    still_thinking: bool = False
    tokens: tuple[int, ...] = ()  # of the reply
    notices: tuple[Notice, ...] = ()
    end_text: str | None = None  # the end marker, where it was matched as text, which no grammar can rule out
    budget_spent: bool = False  # the server closed the reasoning
    step_seconds: float = field(default=0, compare=False)  # what one token takes on this machine


@dataclass(frozen=True, slots=True)
class Output:
    """What one step added to one reply: whole characters, and no part of a stop string. The first is always sent."""

    job: int
    text: str = ""  # of the answer, which is all that follows the opening block of reasoning
    choice: int = 0
    logprobs: tuple[TokenLogprob, ...] = ()
    finish: Finish | None = None
    reasoning: str | None = None  # before `text`, without opener or closer. It is "" for a block that has only opened.
    error: LlamaserveError | None = None  # ends the reply in place of a finish
    encoded: Encoded | None = None  # of an EncodeJob
    progress: TokenProgress | None = None
    reply_tokens: int = field(default=0, compare=False)  # so far

    @property
    def is_last(self) -> bool:
        return bool(self.finish or self.error or self.encoded)
