"""The errors of a conversion: the repo is of another kind, a file is damaged, or the result can't be written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamaserve.core.errors import BadModelFile, ModelUnavailable


def unsupported(what: str) -> ModelUnavailable:
    return ModelUnavailable(f"This model can't be converted: {what}. Use a GGUF repo of it instead.")


def unsupported_adapter(folder: Path, what: str) -> ModelUnavailable:
    return ModelUnavailable(
        f"The adapter in {folder} can't be converted: {what}. "
        "Merge it into its model with PEFT's merge_and_unload(), and serve the result."
    )


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Makes the folder for a converted file, and explains any OSError of the enclosed code."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ModelUnavailable(
            f"Can't write {target}: {error.strerror or error}. "
            "Make room there, or set LLAMASERVE_CACHE_DIR to another folder."
        ) from error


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
