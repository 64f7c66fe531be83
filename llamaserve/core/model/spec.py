"""What the user wrote about one model. The descriptions become the reference and the catalog's JSON Schema."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field

from llamaserve.core.events import Notice
from llamaserve.core.requests import Message
from llamaserve.core.sampling import Sampling

# Marks for a field, given with Annotated.
AFFECTS_LOAD = object()  # a change needs a new load
IN_TOKENS = object()  # the catalog takes `8k`
IN_BYTES = object()  # the catalog takes `6GiB`
IN_SECONDS = object()  # the catalog takes `10m`

KvType = Literal["f16", "q8_0", "q4_0"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Pooling = Literal["mean", "cls", "last"]
Speculation = Literal["auto", "off", "always"]
TokenCount = Annotated[int, Field(ge=1, le=2**24), IN_TOKENS]
Text = Annotated[str, Field(min_length=1)]

TEMPLATE_NAMES = ("plain", "chatml", "llama2", "llama3", "mistral", "gemma", "alpaca", "vicuna")


class Rope(BaseModel):
    """Position scaling. A field left out keeps the file's own value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scaling: Literal["none", "linear", "yarn"] | None = Field(None, description="How positions are stretched.")
    factor: float | None = Field(
        None, gt=0, description="How many times they are stretched. With `yarn`, unset derives it from the context."
    )
    original_context: Annotated[int | None, IN_TOKENS] = Field(
        None, gt=0, lt=2**32, description="The trained length, before scaling."
    )
    base: float | None = Field(None, gt=0, description="The base frequency, also called theta.")


class Prefixes(BaseModel):
    """Texts that go before what is embedded. A field left out keeps the model's own."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    query: str | None = Field(None, description="For a request whose `input_type` is `query`.")
    document: str | None = Field(None, description="For a request whose `input_type` is `document`, or that has none.")


class Adapter(BaseModel):
    """A LoRA adapter."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    source: Path | str  # a GGUF or a PEFT folder, or else a repo
    scale: float = Field(1, ge=-100, le=100)


class Entry(BaseModel):
    """The keys of one model in the catalog. A new field is read by its type and its marks, with no other edit."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    path: Path | None = Field(None, description="A GGUF file, relative to the catalog. Give this or `hf`.")
    hf: str | None = Field(None, description="A Hugging Face repo: `owner/repo`, `owner/repo:QUANT` or its address.")
    description: Text | None = Field(None, description="What the model is for, as `list`, `search` and the page say.")
    aliases: tuple[Text, ...] = Field((), description="More names that requests may use.")
    projector: Literal["auto", "none"] | Path = Field(
        "auto", description="The GGUF that lets the model see. `auto` looks beside the model, or in its repo."
    )
    image_tokens: Annotated[TokenCount | None, AFFECTS_LOAD] = Field(
        None, description="The most tokens that one picture may take, where the model lets us choose."
    )
    adapters: tuple[Adapter, ...] = Field(
        (), max_length=16, description="LoRA adapters: each a GGUF, a PEFT folder or a repo, alone or with a `scale`."
    )
    system: Text | None = Field(None, description="The system prompt for conversations that bring none.")
    thinking: Literal["on", "off"] | Effort | TokenCount | None = Field(
        None, description="For requests that say nothing of thinking: a switch, an effort or a budget in tokens."
    )
    template_vars: dict[str, Any] = Field({}, description="Defaults for a request's `chat_template_kwargs`.")
    pooling: Annotated[Pooling | None, AFFECTS_LOAD] = Field(
        None, description="How one vector is made of a text's tokens. It also marks the file as an embedding model."
    )
    prefixes: Prefixes = Field(Prefixes(), description="Texts that go before what is embedded.")
    truncate: bool | None = Field(
        None,
        description="`true` cuts a text too long to embed or rerank, `false` refuses it. Unset reads it in windows.",
    )
    context: Annotated[TokenCount | Literal["auto"], AFFECTS_LOAD] = Field(
        "auto", description="Tokens of context. `auto` is the trained length, at most 32768, less if memory is short."
    )
    parallel: Annotated[int, AFFECTS_LOAD] = Field(
        4, ge=1, le=64, description="Requests that run at once. They share the context, and each may use all of it."
    )
    overflow: Literal["error", "trim"] = Field(
        "error", description="What a prompt that is too long gets. `trim` drops the oldest turns, with a warning."
    )
    rope: Annotated[Rope, AFFECTS_LOAD] = Field(
        Rope(), description="Position scaling. A key left out keeps the file's own value."
    )
    gpu_layers: Annotated[Annotated[int, Field(ge=0, lt=2**31)] | Literal["auto", "all"], AFFECTS_LOAD] = Field(
        "auto", description="Layers on the GPU, counting the output layer. `auto` is as many as fit."
    )
    gpu_memory: Annotated[int | None, IN_BYTES, AFFECTS_LOAD] = Field(
        None, ge=0, le=2**50, description="The most to use on each device. Unset is what is free, less a margin."
    )
    devices: Annotated[tuple[Text, ...], AFFECTS_LOAD] = Field(
        (), max_length=16, description="The GPUs that it may use, as `llamaserve engine` names them. Unset is any."
    )
    expert_cache: Annotated[Annotated[int, Field(ge=1, le=2**50), IN_BYTES] | Literal["auto", "off"], AFFECTS_LOAD] = (
        Field("auto", description="GPU memory for a mixture's most used experts. `auto` has it where it times faster.")
    )
    kv_cache: Annotated[KvType | Literal["auto"], AFFECTS_LOAD] = Field(
        "auto", description="Precision of the context's memory. `auto` is f16, or q8_0 on a GPU that is short of room."
    )
    attention: Annotated[Literal["auto", "engine"], AFFECTS_LOAD] = Field(
        "auto",
        description="`auto` uses our own attention and matrix kernels on the CPU, and `engine` llama.cpp's.",
    )
    max_tokens: TokenCount | None = Field(
        None, description="The limit for requests that name none. Unset runs until the model or the context ends."
    )
    template: Path | str | None = Field(  # a file, or one of TEMPLATE_NAMES
        None, description=f"Replaces the GGUF's chat template: a Jinja file, or one of {', '.join(TEMPLATE_NAMES)}."
    )
    stop: tuple[Text, ...] = Field((), max_length=256, description="Texts that end a reply, beside the model's own.")
    loop_guard: bool = Field(True, description="Ends a reply that keeps repeating one cycle.")
    sampling: Sampling = Field(Sampling(), description="Sampling for requests that name none. It overrides the GGUF's.")
    speculation: Annotated[Speculation, AFFECTS_LOAD] = Field(
        "auto", description="`auto` drafts tokens when that makes replies faster, and `always` even when it does not."
    )
    draft: Literal["auto", "none"] | Path | str = Field(  # a str is a repo, or a name until the catalog has resolved it
        "auto",
        description="A model that guesses tokens: a name, a path or a repo. `auto` is the MTP head, if any.",
    )
    rpc: Annotated[tuple[Text, ...], AFFECTS_LOAD] = Field(
        (), max_length=15, description="`host:port` of each `llamaserve node` to use."
    )
    idle_unload: Annotated[float | None, IN_SECONDS] = Field(
        None, ge=0, le=1e8, description="Unloads the model after this long unused. Unset or `never` keeps it."
    )


def _unpack(annotation: object) -> list[object]:
    """Returns every type, literal value and mark in an annotation."""
    return [get_origin(annotation) or annotation, *(part for arg in get_args(annotation) for part in _unpack(arg))]


# The keys that hold keys of their own, such as `rope`.
GROUPS = {name: type(each.default) for name, each in Entry.model_fields.items() if isinstance(each.default, BaseModel)}
FIELDS = {name: field for name, field in Entry.model_fields.items() if name not in GROUPS}
FIELDS |= {f"{group}.{name}": field for group, model in GROUPS.items() for name, field in model.model_fields.items()}
# What the catalog's reader goes by: the types, words and marks of each key, such as "context" or "rope.base".
FIELD_TYPES = {key: _unpack(field.annotation) + field.metadata for key, field in FIELDS.items()}
# An edit to any other key takes effect with the next request, with no reload, unless it names another file.
LOAD_KEYS = tuple(name for name, field in Entry.model_fields.items() if AFFECTS_LOAD in field.metadata)


class ModelSpec(Entry):
    """An entry with its name, after `defaults` and overrides are applied."""

    name: str
    origins: dict[str, str] = {}  # key, such as "rope.base", to the file and line that set it
    lint_warnings: tuple[Notice, ...] = ()  # about values in the catalog that can be read in two ways
    # Only a model from Ollama's store has these.
    seed: int | None = None
    examples: tuple[Message, ...] = ()  # turns that go before every conversation
    notices: tuple[Notice, ...] = ()  # about parameters that are not applied
    fallback_template: str | None = None  # one of TEMPLATE_NAMES or "unknown", used when the GGUF has no template
