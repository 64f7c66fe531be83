"""The child process that runs chat templates, in the Jinja sandbox that Transformers uses.

That sandbox keeps a template away from Python, but not from using any amount of time or memory. So a template runs
here, where it can be killed. `sandbox.py` is the other end of the pipe. This module imports nothing of llamaserve's,
so that the process starts quickly and stays small.
"""

import faulthandler
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_MAX_ERROR_LENGTH = 300
_WALL_CLOCK_FACTOR = 5  # chosen by hand, to allow for a busy machine


class _Environment(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # A shortcut to the same answer. Gemma 4's template reads a namespace once for each pair of messages.
        if type(obj) is Namespace:
            return not attr.startswith("_")
        # Transformers forbids these two, but templates written for llama.cpp use them.
        edits_list = isinstance(obj, list) and attr in ("append", "pop")
        return edits_list or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Writes JSON as Transformers does. Unlike Jinja's own filter, it keeps the order of keys and escapes no HTML."""
    if isinstance(value, Iterator):  # templates written for llama.cpp pass it the result of `map`
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object, /) -> NoReturn:
    raise TemplateError(str(message))


@lru_cache(maxsize=32)
def _compile(source: str) -> Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _render(source: str, pickled_variables: bytes | None, seconds: float, max_length: int) -> tuple[str, str]:
    """Returns the outcome's name, and the output or the error's text. Without variables, it only compiles."""
    template = None
    try:
        template = _compile(source)
        _start_timer(seconds)
        text = "" if pickled_variables is None else template.render(pickle.loads(pickled_variables))
    except MemoryError:
        return "out_of_memory", ""
    except Exception as error:  # a template can make Python raise anything
        reason = (str(error) or type(error).__name__)[:_MAX_ERROR_LENGTH]
        if template is None:
            line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
            return "invalid", line + reason
        # Some templates recurse without end on a tool's schema, and then take a simpler one.
        return "refused", "it calls itself without end" if isinstance(error, RecursionError) else reason
    return ("too_long", "") if len(text) > max_length else ("ok", text)


def _start_timer(seconds: float) -> None:
    """Has this process killed after so much CPU time, even inside a C call. It replaces any earlier timer."""
    if sys.platform == "win32":  # which has no timer of CPU time
        faulthandler.dump_traceback_later(seconds * _WALL_CLOCK_FACTOR, exit=True)
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _stop_timer() -> None:
    if sys.platform == "win32":
        faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _cap_memory(size: int) -> None:
    """Makes larger allocations fail on Linux. This backs up the parent, which watches the memory on every system."""
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # the hard limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (size, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _send(message: object) -> None:
    sys.stdout.buffer.write(pickle.dumps(message))
    sys.stdout.buffer.flush()


def main() -> None:
    """Answers requests on stdin until the parent closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C in the terminal is meant for the parent
    _send(os.getpid())  # on Windows, the process that the parent started may be only a launcher
    with suppress(EOFError):
        while True:
            # The limits come first, since the last request's may be too low even to read this one.
            compile_seconds, seconds, memory, max_length = pickle.load(sys.stdin.buffer)
            _cap_memory(2 * memory)
            source, pickled_variables = pickle.load(sys.stdin.buffer)
            start = time.process_time()
            _start_timer(compile_seconds)
            outcome, text = _render(source, pickled_variables, seconds, max_length)
            _stop_timer()
            _send((outcome, text, time.process_time() - start))


if __name__ == "__main__":
    main()
