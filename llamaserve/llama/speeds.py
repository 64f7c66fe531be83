"""Measures how fast a model reads a prompt and writes a reply. It runs in a child process."""

from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pydoc_data.topics import topics

from llamaserve.core.errors import DoesNotFit
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.scheduler.backend import Span

# These were chosen by hand.
_PROMPT_TOKENS, _REPLY_TOKENS = 2048, 128
_PART_SECONDS = 4  # the prompt and the reply each end early after this long
_FIRST_BATCH, _GROWTH = 32, 4


def measure(options: LoadOptions, threads: int | None) -> tuple[float, float]:
    """Returns the tokens a second of a prompt, and of a reply that follows it.

    Both are a page of Python's manual. Real text uses a mixture's experts as a chat does, and is the same in each run.
    """
    with closing(load(options, threads)) as loaded:
        backend = LlamaBackend(loaded)
        tokens = cycle(Vocabulary(loaded.model).tokenize_text(" ".join(topics["types"].split()), controls=False))
        n_prompt, n_reply = min(_PROMPT_TOKENS, backend.context // 2), min(_REPLY_TOKENS, backend.context // 2)
        batch = _warm_up(backend, tokens, min(backend.max_batch, n_prompt))
        prompt = _time_steps(backend, tokens, 0, batch, n_prompt // batch)
        reply = _time_steps(backend, tokens, batch * len(prompt), 1, n_reply)
    settled = reply[len(reply) // 2 :]  # by then an expert cache holds what the text uses
    return batch * len(prompt) / sum(prompt), len(settled) / sum(settled)


def _warm_up(backend: LlamaBackend, tokens: Iterator[int], most: int) -> int:
    """Runs ever larger steps, and returns the largest size that takes no more than a few seconds."""

    def seconds_from_start(size: int) -> float:
        (seconds,) = _time_steps(backend, tokens, 0, size, 1)
        backend.truncate(0, 0)
        return seconds

    size = min(_FIRST_BATCH, most)
    seconds_from_start(1)  # the first steps read the weights in, and compile a GPU's kernels
    seconds_from_start(size)
    while seconds_from_start(size) < _PART_SECONDS / 2 and size < most:
        size = min(size * _GROWTH, most)
    return size


def _time_steps(backend: LlamaBackend, tokens: Iterator[int], start: int, size: int, count: int) -> list[float]:
    """Returns the seconds of each of `count` steps of `size` tokens, or of fewer if the time runs out."""
    times: list[float] = []
    while len(times) < count and sum(times) < _PART_SECONDS:
        seconds = backend.decode([Span(0, start + size * len(times), list(islice(tokens, size)), n_logits=1)])
        if seconds is None:
            raise DoesNotFit("The context is too short for a timing.")
        times.append(seconds)
    return times
