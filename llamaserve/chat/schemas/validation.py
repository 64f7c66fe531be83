"""Checks a finished value against its schema, and a schema against the standard."""

import json
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match

from llamaserve.chat.schemas.normal_form import InvalidSchema, Node, normal_form
from llamaserve.core.requests import JsonSchema

_MAX_SECONDS = 0.25  # chosen by hand: other replies wait meanwhile, and a pattern or a union can take any time
_FORMATS = FormatChecker(["date", "email", "idn-email", "ipv4", "ipv6", "uuid"])

Keyword = Callable[[Any, Any, Any, Node], Iterator[ValidationError]]


def check_schema(normal: Node) -> None:
    error = best_match(Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(normal))
    if error:
        raise InvalidSchema(f"at {'/'.join(map(str, error.absolute_path)):.200}, {error.message:.300}")


def pattern_matches(pattern: str, text: str) -> bool:
    try:
        return bool(regex.search(pattern, text, timeout=_MAX_SECONDS / 10))
    except (regex.error, TimeoutError):
        return False


def mismatch(text: str, schema: JsonSchema) -> str | None:
    """Returns why a JSON text does not fit a schema, without quoting it. None means that it fits or can't be judged."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return "it is not valid JSON"
    try:
        error = best_match(_TimedKeywords().validator(normal_form(schema)[0]).iter_errors(value))
    except (TimeoutError, RecursionError):
        return "checking it took too long"
    except Exception:  # the library raises anything for a malformed keyword
        return None
    return f"it breaks `{'/'.join(map(str, error.absolute_schema_path)):.200}`" if error else None


class _TimedKeywords:
    """jsonschema's keyword checks, with a time limit.

    Those that match patterns are replaced, since jsonschema's can't be interrupted and lack JavaScript's Unicode
    classes.
    """

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _MAX_SECONDS

    def validator(self, schema: Node) -> Any:
        own = {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        keywords = {name: self._timed(keyword) for name, keyword in {**Draft202012Validator.VALIDATORS, **own}.items()}
        return validators.extend(Draft202012Validator, keywords)(schema, format_checker=_FORMATS)  # type: ignore[no-untyped-call]

    def _timed(self, keyword: Keyword) -> Keyword:
        return lambda *arguments: keyword(*arguments) if self._seconds_left() else iter(())

    def _seconds_left(self) -> float:
        left = self._deadline - time.thread_time()
        if left <= 0:
            raise TimeoutError
        return left

    def _search(self, pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=self._seconds_left()))

    def _pattern(self, _: Any, pattern: str, value: Any, node: Node) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self._search(pattern, value):
            yield ValidationError("no match")

    def _pattern_properties(self, validator: Any, schemas: Node, value: Any, node: Node) -> Iterator[ValidationError]:
        for key, pattern in product(value if isinstance(value, dict) else (), schemas):
            if self._search(pattern, key):
                yield from validator.descend(value[key], schemas[pattern], schema_path=pattern)

    def _additional_properties(self, validator: Any, schema: Any, value: Any, node: Node) -> Iterator[ValidationError]:
        for key in value.keys() - node.get("properties", {}) if isinstance(value, dict) else ():
            if not any(self._search(pattern, key) for pattern in node.get("patternProperties", ())):
                yield from validator.descend(value[key], schema)
