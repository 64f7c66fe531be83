"""The models that a request may name."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from llamaserve.core.errors import UnknownModel
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.repo import RepoRef

_MOST_NAMES_SHOWN = 100
_LONGEST_NAME_SHOWN = 200


@dataclass(frozen=True)
class Catalog:
    models: Mapping[str, ModelSpec]
    default: str | None = None
    path: Path | None = None  # of the file

    def find(self, name: str | None) -> ModelSpec:
        """The model with this name or alias, or the default for no name."""
        name = name or self.default or ""
        if spec := self.get(name):
            return spec
        source = f" The catalog is {self.path}." if self.path else ""
        if not self.models:
            raise UnknownModel(
                f"There are no models. Add one to the catalog, or run `llamaserve pull`.{source}", "model"
            )
        name = name[:_LONGEST_NAME_SHOWN]
        shown = list(islice(self.models, _MOST_NAMES_SHOWN))
        more = f" and {len(self.models) - len(shown)} more" if len(self.models) > len(shown) else ""
        raise UnknownModel(
            f"The model {name!r} does not exist.{did_you_mean(name, self.models)} "
            f"The known models are: {', '.join(shown)}{more}.{source}",
            "model",
        )

    def get(self, name: str) -> ModelSpec | None:
        if spec := self.models.get(name):
            return spec
        return next(filter(None, map(self._loosely.get, _spellings(name))), None)

    @cached_property
    def _loosely(self) -> dict[str, ModelSpec]:
        # What comes later wins: a name over an alias over a repo, and among equals the first model.
        specs = list(self.models.values())[::-1]
        repos = {spec.hf.casefold(): spec for spec in specs if spec.hf}
        aliases = {alias.casefold(): spec for spec in specs for alias in spec.aliases}
        return repos | aliases | {spec.name.casefold(): spec for spec in specs}


def _spellings(name: str) -> Iterator[str]:
    """Ollama's clients add `:latest` or leave it out, and put `hf.co/` before a repo."""
    loose = name.casefold()
    yield from (loose, loose.removesuffix(":latest"), f"{loose}:latest")
    with suppress(ValueError):
        yield str(RepoRef.parse(name[: 10 * _LONGEST_NAME_SHOWN])).casefold()


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest choice; nothing when none is near."""
    nearest = difflib.get_close_matches(word[:_LONGEST_NAME_SHOWN].lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
