"""A model's chat template, with its BOS and EOS tokens."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llamaserve.chat.rendering.sandbox import TemplateTooCostly, run_template

_MAX_SOURCE_LENGTH = 2**18  # chosen by hand, several times the longest published template


class Template:
    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        """Raises TemplateFailed if the source is not valid Jinja, and TemplateTooCostly if it passes a limit."""
        if len(source) > _MAX_SOURCE_LENGTH:
            raise TemplateTooCostly(f"is longer than {_MAX_SOURCE_LENGTH} characters")
        run_template(source, None)
        self.source = source
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._seconds_left = math.inf

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        """Raises TemplateFailed if the template refuses the messages, and TemplateTooCostly if it passes a limit."""
        if self._seconds_left < 0:
            raise TemplateTooCostly("is too slow on short conversations")
        text, seconds = run_template(self.source, {**variables, **self._tokens, "messages": messages})
        self._seconds_left -= seconds
        return text

    @contextmanager
    def total_time_limit(self, seconds: float) -> Iterator[None]:
        """Limits the CPU time of all renders in the block together. Use it before other threads have the template."""
        self._seconds_left = seconds
        try:
            yield
        finally:
            self._seconds_left = math.inf
