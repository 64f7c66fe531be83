"""The base class of every request body, and its validation errors in a client's terms."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from llamaserve.api.encoding import Json
from llamaserve.core.errors import InvalidRequest, LlamaserveError
from llamaserve.core.events import Notice

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # stops at its first bad item, so that refusing it is quick

# Fields that can't change a reply: labels, hints for a provider's own cache or billing, and what clients echo back.
_HARMLESS = frozenset(
    {"user", "metadata", "safety_identifier", "service_tier", "stream_options", "request_id", "session_id", "id_slot"}
    | {"prompt_cache_key", "prompt_cache_retention", "cache_control", "cache_salt", "include_obfuscation", "betas"}
)
_HARMLESS_NESTED = _HARMLESS | {"id", "type", "index", "status", "signature", "annotations", "logprobs", "citations"}
_MAX_FIELDS = 10_000  # unknown ones are kept, and a million would take seconds
_MAX_NAMED = 20  # ignored fields that one reply's warnings name


class Body(BaseModel):
    """A JSON object in a request. Null means absent, numbers may be strings, and unknown fields get a warning."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, frozen=True, defer_build=True)

    # Maps other names to the field that they stand for when it is absent.
    synonyms: ClassVar[Mapping[str, str]] = {}
    # Maps known fields that are not applied to their no-op values. Those, and falsy values, get no warning.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Adds to `_HARMLESS` for this class.
    harmless: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_synonyms(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"An object may have at most {_MAX_FIELDS} fields")
        given = {name: value for name, value in cls.normalize(data).items() if value is not None}
        for synonym, name in cls.synonyms.items():
            if synonym in given and given.get(name) == "":  # Go's clients send every field, used or not
                del given[name]
            if given.get(synonym) == "" and name in given:
                del given[synonym]
            if synonym in given and given.setdefault(name, given[synonym]) == given[synonym]:
                del given[synonym]
        return given

    @classmethod
    def normalize(cls, data: Json) -> Json:
        """Rewrites other servers' forms of the JSON as ours. Override it where `synonyms` is not enough."""
        return data

    @classmethod
    def parse(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _invalid_request(error, data) from None

    def forbid_unloading(self, refusal: LlamaserveError) -> None:
        """Tells the body that its client may not manage models. A body that can unload one overrides this."""

    def notices(self) -> tuple[Notice, ...]:
        """Returns a warning for each field, at any depth, that asks for something and is not applied."""
        found: dict[tuple[str, str], Body] = {}
        self._collect_ignored("", found)
        notices = [ignored(path + name, body.why_ignored(name)) for (path, name), body in [*found.items()][:_MAX_NAMED]]
        if len(found) > _MAX_NAMED:
            notices.append(Notice("ignored_field", f"More fields than these {_MAX_NAMED} were not applied."))
        return tuple(notices)

    def why_ignored(self, name: str) -> str:
        if name in self.unsupported:
            return "it is not supported here"
        if name in self.synonyms:
            return f"`{self.synonyms[name]}` is given too, with another value"
        known = [*(field.alias or each for each, field in type(self).model_fields.items()), *self.synonyms]
        nearest = get_close_matches(name.lower(), known, 1)
        return "there is no such field" + (f". The nearest is `{nearest[0]}`" if nearest else "")

    def _collect_ignored(self, path: str, found: "dict[tuple[str, str], Body]") -> None:
        """Maps the path and name of each ignored field, here or nested, to the body that holds it."""
        harmless = _HARMLESS_NESTED if path else _HARMLESS
        for name, value in (self.model_extra or {}).items():
            no_ops = (0, *self.unsupported[name]) if name in self.unsupported else ()  # 0 equals `false` too
            is_silent = value in ("", [], {}, *no_ops) or name in harmless or name in self.harmless
            if not is_silent and len(found) <= _MAX_NAMED:
                found.setdefault((path, name[:60]), self)
        for name, value in self.__dict__.items():
            if isinstance(value, Body):
                value._collect_ignored(f"{path}{name}.", found)
            elif isinstance(value, list):
                for item in (each for each in value if isinstance(each, Body)):
                    item._collect_ignored(f"{path}{name}[].", found)


class ModelField(Body):
    model: str = Field("", description="A name from the model list. Empty means the default model.")


class NamedModel(Body):
    """Names the model of a route that has no default one, such as a pull."""

    synonyms = {"name": "model"}

    model: str = Field(min_length=1)


class DeleteBody(NamedModel):
    force: bool = Field(False, description="Deletes the files even if other entries of the catalog use them.")


def ignored(field: str, why: str = "it is not supported here") -> Notice:
    return Notice("ignored_field", f"`{field}` was not applied: {why}.")


def hosted_tool(index: int, kind: str) -> Notice:
    """Returns the warning for one of a request's tools that is no function, such as a provider's own web search."""
    why = f"this server has no `{kind:.40}` tool, so that one was left out. The others are not affected"
    return ignored(f"tools[{index}]", why)


def _invalid_request(error: ValidationError, data: Json) -> InvalidRequest:
    # A union fails once for each alternative; the one that got deepest is the one that the client meant.
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    problem = max(problems, key=lambda each: (len(_json_path(each, data)), not each["type"].endswith("_type")))
    param = "".join(_json_path(problem, data)).lstrip(".")[:200]
    message = "Input should be an object" if problem["type"] in ("model_type", "dict_type") else problem["msg"]
    reason = message.removeprefix("Value error, ").rstrip(".")[:500]
    return InvalidRequest(f"`{param}`: {reason}." if param else f"{reason}.", param or None)


def _json_path(problem: ErrorDetails, data: Any) -> list[str]:
    """Returns the steps to a problem's place in the client's JSON, without pydantic's names for union members."""
    steps = []
    for step in problem["loc"]:
        if isinstance(data, list) and isinstance(step, int) and step < len(data):
            steps.append(f"[{step}]")
        elif isinstance(data, dict) and data.get(step) is not None:
            steps.append(f".{step}")
        else:
            continue
        data = data[step]
    return [*steps, f".{problem['loc'][-1]}"] if problem["type"] == "missing" else steps
