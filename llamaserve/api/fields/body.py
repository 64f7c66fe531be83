"""The base of every request model, and its errors in a client's terms."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from llamaserve.api.encoding import Json
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice

_MOST_FIELDS = 10_000  # unknown ones are kept, and a million would take seconds
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # stops at its first bad item, so that refusing it is quick


class Body(BaseModel):
    """Null means absent, numbers may come as strings, and unknown fields pass."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, frozen=True, defer_build=True)

    # Other spellings of a field, used when the field itself is absent.
    synonyms: ClassVar[Mapping[str, str]] = {}
    # Known fields that are not applied, each with the values that ask for nothing. Empty values never do.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if len(data) > _MOST_FIELDS:
            raise ValueError(f"An object may have at most {_MOST_FIELDS} fields")
        given = {name: value for name, value in data.items() if value is not None}
        for synonym, name in cls.synonyms.items():
            if synonym in given:
                given.setdefault(name, given.pop(synonym))
        return given

    @classmethod
    def parse(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error, data) from None

    def notices(self) -> tuple[Notice, ...]:
        """One notice for each `unsupported` field that asks for something."""
        extra = self.model_extra or {}
        return tuple(
            ignored(name) for name, idle in self.unsupported.items() if extra.get(name) and extra[name] not in idle
        )


def ignored(field: str, why: str = "it is not supported here") -> Notice:
    return Notice("ignored_field", f"`{field}` was not applied: {why}.")


def _explain(error: ValidationError, data: Json) -> InvalidRequest:
    # A union fails once for each alternative; the one that got deepest is the one that the client meant.
    problems = error.errors(include_url=False, include_input=False, include_context=False)
    problem = max(problems, key=lambda each: (len(_path(each, data)), not each["type"].endswith("_type")))
    param = "".join(_path(problem, data)).lstrip(".")[:200]
    message = "Input should be an object" if problem["type"] in ("model_type", "dict_type") else problem["msg"]
    reason = message.removeprefix("Value error, ").rstrip(".")[:500]
    return InvalidRequest(f"`{param}`: {reason}." if param else f"{reason}.", param or None)


def _path(problem: ErrorDetails, data: Any) -> list[str]:
    """The problem's place in the client's JSON, without pydantic's names for union members."""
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
