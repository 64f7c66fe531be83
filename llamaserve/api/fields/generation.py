"""The fields of a request for text that the dialects share."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, StrictBool, field_validator, model_validator

from llamaserve.api.encoding import Json, from_json
from llamaserve.api.fields.body import Body, Items, ModelField, ignored
from llamaserve.api.fields.raw_prompts import TokenId
from llamaserve.core.events import Notice
from llamaserve.core.requests import Generation
from llamaserve.core.sampling import Sampling

Bias = StrictBool | Annotated[float, Field(ge=-100, le=100)]  # strict, or a bias of 0 would pass for `false`
_MAX_BIASES = 2**19  # twice the largest vocabulary in use
_INTEGER = re.compile(r"-?[0-9]+")
# llama.cpp's order of samplers, which is ours too: as a list, and as the letters of its flag.
_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


def _string_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _check_length(limit: int, value: object) -> object:
    """Refuses too many entries up front, since pydantic would describe a million bad ones before counting them."""
    if isinstance(value, dict | list) and len(value) > limit:
        raise ValueError(f"Give at most {limit} entries")
    return value


def _parse_json_text(value: object) -> object:
    """Parses a value that came as JSON text. Its length is bounded, since the body's limits don't see into it."""
    return from_json(value) if isinstance(value, str) and len(value) < 2**16 else value


def _biases_as_pairs(biases: object) -> object:
    _check_length(_MAX_BIASES, biases)
    if not isinstance(biases, dict):
        return biases
    return [(int(key) if _INTEGER.fullmatch(key) else key, bias) for key, bias in biases.items()]


Biases = Annotated[
    Items[tuple[TokenId | str, Bias]],
    BeforeValidator(_biases_as_pairs, json_schema_input_type=dict[str, Bias] | list[tuple[TokenId | str, Bias]]),
]
Texts = Annotated[Items[str], BeforeValidator(_string_as_list, json_schema_input_type=str | list[str])]


class SamplerFields(Body, Sampling):
    model_config = ConfigDict(extra="allow")

    synonyms = {
        "repetition_penalty": "repeat_penalty",
        "n_predict": "max_tokens",
        "num_predict": "max_tokens",
        "max_new_tokens": "max_tokens",
        "max_output_tokens": "max_tokens",
        "stop_sequences": "stop",
        "n_cmpl": "n",
        "mirostat_mode": "mirostat",
    }

    max_tokens: int = Field(-1, ge=-1, description="The most tokens in a reply. -1 leaves it to the catalog.")
    seed: int = Field(-1, ge=-(2**63), lt=2**64, description="-1 picks one at random.")
    stop: Texts = Field([])

    @field_validator("dry_sequence_breakers", "mirostat", mode="before")
    @classmethod
    def _parse_and_limit(cls, value: object) -> object:
        return _check_length(64, _parse_json_text(value))  # SillyTavern keeps the list as JSON text

    def generation(self) -> Generation:
        given = self.model_fields_set & Sampling.model_fields.keys()
        return Generation(
            sampling=Sampling.model_construct(**{name: getattr(self, name) for name in given}),
            max_tokens=self.max_tokens if self.max_tokens >= 0 else None,
            seed=None if self.seed == -1 else self.seed,
            stop=tuple(filter(None, self.stop)),
        )


class NamedSchema(Body):
    harmless = ("name", "strict", "description")

    definition: Json | None = Field(None, alias="schema")


class ResponseFormat(Body):
    harmless = NamedSchema.harmless

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # where llama.cpp's clients put it

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.to_schema() is None:
            raise ValueError("The type json_schema needs a schema, as `json_schema.schema`")
        return self

    def to_schema(self) -> Json | None:
        """Returns the JSON Schema that the reply must match, or None for free text."""
        if self.type == "json_schema" or "type" not in self.model_fields_set:
            named = self.json_schema.definition if self.json_schema else None
            return self.definition if named is None else named
        return (self.definition or {"type": "object"}) if self.type == "json_object" else None


class Prediction(Body):
    content: str | Items[dict[str, Any]] = ""

    def text(self) -> str:
        parts = [{"text": self.content}] if isinstance(self.content, str) else self.content
        return "".join(str(part.get("text", "")) for part in parts)


class StructuredOutputs(Body):
    """vLLM's way to ask for a schema, a regex, one of several texts or a grammar."""

    definition: Annotated[Json | None, BeforeValidator(_parse_json_text)] = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] = Field([])
    grammar: str = ""

    def apply_to(self, generation: Generation) -> Generation:
        """Returns the generation with these constraints in place of its own."""
        literals = ['"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"' for text in self.choice]
        choice_grammar = "root ::= " + " | ".join(literals) if literals else None
        schema = {"type": "object"} if self.json_object and self.definition is None else self.definition
        return replace(
            generation,
            schema=generation.schema if schema is None else schema,
            gbnf=self.grammar or choice_grammar or generation.gbnf,
            regex=self.regex,
        )


class AdapterScale(Body):
    harmless = ("path",)  # as /lora-adapters lists it

    id: int = Field(ge=0, description="The adapter's place in the entry's `adapters`, from 0.")
    scale: float = Field(ge=-100, le=100)


class TextBody(SamplerFields, ModelField):
    """A request for text in any dialect but Ollama's. Apps carry one route's fields to the others."""

    # A route that has one of these as a field applies it.
    unsupported = {
        "samplers": (_SAMPLERS, "edskypmxt"),
        "response_format": ({"type": "text"},),
        **dict.fromkeys(["n", "best_of", "min_keep", "tfs_z"], (1,)),
        **dict.fromkeys(["adaptive_target", "t_max_prompt_ms", "t_max_predict_ms"], (-1,)),
        **dict.fromkeys(["logit_bias", "json_schema", "grammar", "prediction", "ignore_eos", "reasoning_effort"], ()),
        **dict.fromkeys(["logprobs", "top_logprobs", "n_probs", "echo", "tools", "chat_template", "store"], ()),
        **dict.fromkeys(["top_a", "min_tokens", "n_indent", "post_sampling_probs", "response_fields"], ()),
        **dict.fromkeys(["grammar_lazy", "return_tokens", "stop_token_ids", "n_keep", "n_discard", "num_keep"], ()),
        "cache_prompt": (True,),
    }
    synonyms = {**SamplerFields.synonyms, "max_completion_tokens": "max_tokens"}

    stream: bool = False
    loop_guard: bool | None = Field(None, description="End a reply that repeats itself without end.")
    bad_words: Texts = Field([], description="Texts that the reply may not hold.")
    lora: Items[AdapterScale] = Field([], description="Scales for the entry's adapters. One that is left out is off.")
    return_progress: bool = Field(False, description="Stream `prompt_progress` during prefill.")
    timings_per_token: bool = Field(False, description="Stream `timings` with the text.")

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """Moves settings up out of `options`, where apps written for Ollama send them whatever the route."""
        options = data.get("options")
        if not isinstance(options, dict):
            return data
        moved = {name: value for name, value in options.items() if data.get(name) in (None, value)}
        conflicting = {f"options.{name}": value for name, value in options.items() if name not in moved}
        return data | moved | conflicting | {"options": None}

    def why_ignored(self, name: str) -> str:
        return "the request has it outside `options` too" if name.startswith("options.") else super().why_ignored(name)

    def generation(self) -> Generation:
        scales = {adapter.id: adapter.scale for adapter in self.lora}
        return replace(
            super().generation(),
            model=self.model or None,
            loop_guard=self.loop_guard,
            bad_words=tuple(self.bad_words),
            adapter_scales=scales if "lora" in self.model_fields_set else None,
            reports_progress=self.streams_progress() and (self.return_progress or self.timings_per_token),
            notices=self.notices(),
        )

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices()
        if (self.model_extra or {}).get("cache_prompt") is False:
            notices += (ignored("cache_prompt", "a known prefix is always reused"),)
        for name in ("return_progress", "timings_per_token"):
            if getattr(self, name) and not self.streams_progress():
                notices += (ignored(name, "it needs `stream`, on a route other than Anthropic's"),)
        return notices

    def streams_progress(self) -> bool:
        return self.stream


class GenerationBody(TextBody):
    """OpenAI's fields with llama.cpp's additions: apps mix the two on the routes of both."""

    n: int = Field(1, ge=1)
    logit_bias: Biases = Field([], description="By token id or by text, as an object or as pairs. `false` bans.")
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    json_schema: Json | None = None
    grammar: str = Field("", description="GBNF.")
    prediction: Prediction = Field(default_factory=Prediction)
    ignore_eos: bool = False
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """Gathers vLLM's older `guided_*` fields into `structured_outputs`."""
        data = super().normalize(data)
        guided = {name: data.get(f"guided_{name}") for name in ("json", "regex", "choice", "grammar")}
        if data.get("structured_outputs") or not any(guided.values()):
            return data
        return data | {f"guided_{name}": None for name in guided} | {"structured_outputs": guided}

    def generation(self) -> Generation:
        generation = replace(
            super().generation(),
            choices=self.n,
            logit_bias={token: -math.inf if bias is False else float(bias) for token, bias in self.logit_bias},
            schema=self._schema(),
            gbnf=self.grammar or None,
            prediction=self.prediction.text(),
            ignore_eos=self.ignore_eos,
        )
        return self.structured_outputs.apply_to(generation)

    def notices(self) -> tuple[Notice, ...]:
        notices = super().notices()
        if self.ignore_eos and (self.grammar or self._schema() is not None):
            notices += (ignored("ignore_eos", "a reply ends where its schema or grammar does"),)
        return notices

    def _schema(self) -> Json | None:
        schema = self.response_format.to_schema()
        if schema is not None:
            return schema
        # A client that sends both fields every time leaves the one that it doesn't use empty.
        return (self.json_schema or None) if "grammar" in self.model_fields_set else self.json_schema
