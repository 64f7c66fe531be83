"""A chat template, with the helpers that Transformers gives it."""

import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from llamaserve.chat.rendering.sandbox.environment import Sandbox
from llamaserve.chat.rendering.sandbox.meter import TemplateTooCostly
from llamaserve.core.errors import InvalidRequest

LONGEST_REASON = 300
LONGEST_DATE_FORMAT = 200


class TemplateFailed(InvalidRequest):
    """The template is not valid Jinja, or it refuses a conversation."""


class Template:
    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        self.source = source
        self._deadline = math.inf
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._sandbox = Sandbox(
            {"tojson": self._tojson}, trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self._sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._compiled = self._sandbox.load(source)
        except (TemplateError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
            raise TemplateFailed(f"The chat template is not valid Jinja: {line}{_reason(error)}") from None

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        """Raises TemplateFailed, or TemplateTooCostly when the template passes a bound."""
        if time.thread_time() > self._deadline:
            raise TemplateTooCostly("is too slow on short conversations")
        try:
            return self._sandbox.run(self._compiled, {**variables, **self._tokens, "messages": messages})
        except TemplateTooCostly:
            raise
        except RecursionError:
            raise TemplateTooCostly("calls itself without end") from None
        except Exception as error:  # a template can make Python raise anything
            raise TemplateFailed(f"The chat template refuses this conversation: {_reason(error)}", "messages") from None

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Bounds a run of renderings together. For use before other threads have the template."""
        self._deadline = time.thread_time() + seconds
        try:
            yield
        finally:
            self._deadline = math.inf

    def _tojson(
        self,
        value: object,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
        self._sandbox.meter.spend(indent if isinstance(indent, int) else 0)
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        if indent is None and separators is None:
            return encoder.encode(value)
        return self._sandbox.concat(encoder.iterencode(value))  # these two are repeated for each item


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object, /) -> NoReturn:
    raise TemplateError(str(message))


def _strftime_now(pattern: str, /) -> str:
    if len(pattern) > LONGEST_DATE_FORMAT or re.search(r"%[-_^#]*\d{3}", pattern):
        raise TemplateTooCostly("asks for too long a date")
    return datetime.now().strftime(pattern)


def _reason(error: BaseException) -> str:
    return (str(error) or type(error).__name__)[:LONGEST_REASON]
