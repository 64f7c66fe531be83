"""The errors of a conversion: the repo is of another kind, or one of its files is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.registry.search_words import search_command


class NotConvertible(ModelUnavailable):
    """The model is of a kind that the converter does not know."""


def unsupported(what: str) -> NotConvertible:
    return NotConvertible(f"This model can't be converted: {what}. Use a GGUF repo of it instead.")


@contextmanager
def leading_to_search(repo: str) -> Iterator[None]:
    """Adds the repo's name, and the command that finds its GGUFs, to a refusal in the enclosed code."""
    try:
        yield
    except NotConvertible as error:
        raise ModelUnavailable(f"{repo}: {error.message} `{search_command(repo)}` looks for one.") from None


def unsupported_adapter(folder: Path, what: str) -> ModelUnavailable:
    return ModelUnavailable(
        f"The adapter in {folder} can't be converted: {what}. "
        "Merge it into its model with PEFT's merge_and_unload(), and serve the result."
    )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Reports the file `name` as missing or damaged if the enclosed code fails on its contents."""
    try:
        yield
    except FileNotFoundError:
        raise unsupported(f"it has no {name}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadModelFile(
            f"The model's {name} is damaged ({error!r:.200}). Download it again, or use a GGUF repo instead."
        ) from None
