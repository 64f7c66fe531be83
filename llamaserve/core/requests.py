"""What a client asks for, in no dialect's words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from llamaserve.core.attachments import Attachment
from llamaserve.core.events import Notice
from llamaserve.core.pictures import Picture
from llamaserve.core.sampling import Sampling

Role = Literal["system", "developer", "user", "assistant", "tool"]
ToolMode = Literal["none", "auto", "required"]
InputType = Literal["query", "document"]
JsonSchema = Mapping[str, Any]
RawPrompt = tuple[str | int | Picture, ...]  # an int is a token id


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # of the call that a tool message answers
    name: str | None = None
    pictures: tuple[Picture, ...] = ()  # each stands where `content` has its mark
    attachments: tuple[Attachment, ...] = ()  # likewise, until the service has read them


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: JsonSchema
    strict: bool = False


@dataclass(frozen=True, slots=True)
class LoadHints:
    """What a request asks of its model's load. None leaves each to the catalog."""

    keep_alive: float | None = None  # seconds unused before it is unloaded; may be infinite
    context: int | None = None  # the least that is wanted
    context_field: str = "context"  # the request's name for it, which a warning quotes


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What every request for generated text may say."""

    model: str | None = None  # None means the catalog's default
    max_tokens: int | None = None  # None leaves it to the catalog; 0 only prefills the prompt
    choices: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    logit_bias: Mapping[int | str, float] = field(default_factory=dict)  # by id or by text; -inf bans
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    loop_guard: bool | None = None
    top_logprobs: int | None = None  # None means no logprobs; 0 gives the chosen token's alone
    schema: JsonSchema | None = None
    gbnf: str | None = None
    regex: str | None = None
    bad_words: tuple[str, ...] = ()
    reports_progress: bool = False
    prediction: str = ""
    adapter_scales: Mapping[int, float] | None = None  # by place in the entry's `adapters`; one left out is off
    hints: LoadHints = LoadHints()
    notices: tuple[Notice, ...] = ()  # what the dialect could not honour

    def chat(self, messages: Iterable[Message]) -> "ChatRequest":
        """Returns a chat request with these settings. `completion` and `infill` do the same for their kinds."""
        return ChatRequest(**vars(self), messages=tuple(messages))

    def completion(self, prompts: tuple[RawPrompt, ...]) -> "CompletionRequest":
        return CompletionRequest(**vars(self), prompts=prompts)

    def infill(self, prefix: str, suffix: str, files: Iterable[tuple[str, str]] = ()) -> "InfillRequest":
        return InfillRequest(**vars(self), prefix=prefix, suffix=suffix, files=tuple(files))


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Generation):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolMode = "auto"
    required_tool: str | None = None  # with "required": the one tool to call
    most_calls: int | None = None
    documents: tuple[Mapping[str, Any], ...] = ()  # for the model to answer from
    trims: bool | None = None  # whether the oldest turns go when the prompt is too long. None leaves it to the catalog.
    opens_reply: bool = True
    continue_last: bool = False  # go on with the last assistant message
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    shows_reasoning: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # such as enable_thinking


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(Generation):
    prompts: tuple[RawPrompt, ...]  # each gets `choices` replies


@dataclass(frozen=True, kw_only=True)
class InfillRequest(Generation):
    prefix: str
    suffix: str
    files: tuple[tuple[str, str], ...] = ()  # name and text of other files to show the model


@dataclass(frozen=True, kw_only=True)
class EmbedRequest:
    model: str | None = None
    inputs: Sequence[str | Sequence[int]]
    dimensions: int | None = None
    input_type: InputType | None = None
    prefix: str = ""  # goes before each text. The service chooses it by `input_type`.
    truncate: bool | None = None  # True cuts a long input and False refuses it. None is the catalog's, or else windows.
    hints: LoadHints = LoadHints()
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RerankRequest:
    model: str | None = None
    query: str
    documents: Sequence[str]
    truncate: bool | None = None  # as in EmbedRequest
    hints: LoadHints = LoadHints()
    notices: tuple[Notice, ...] = ()


TextRequest = ChatRequest | CompletionRequest | InfillRequest
EncodeRequest = EmbedRequest | RerankRequest
