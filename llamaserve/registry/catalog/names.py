"""Looks up the model that a request names, and suggests the nearest name for a misspelt one."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llamaserve.core.errors import UnknownModel
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.repo import RepoRef
from llamaserve.registry.search_words import OLLAMA_HOST, explain_ollama_name

_MAX_NAMES_SHOWN = 100
MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class Catalog:
    models: Mapping[str, ModelSpec]
    default: str | None = None
    path: Path | None = None  # of the file

    def find(self, name: str | None) -> ModelSpec:
        """Returns the model with this name or alias, or the default for no name. Raises UnknownModel."""
        name = name or self.default or ""
        if spec := self.get(name):
            return spec
        raise self.unknown(name)

    def unknown(self, name: str, hint: str = "") -> UnknownModel:
        """Returns the error for a name that no model has. A name from Ollama's registry gets a `hint` of its own."""
        name = name[:MAX_NAME_LENGTH]
        hint = explain_ollama_name(name) or hint
        source = f" The catalog is {self.path}." if self.path else ""
        if not self.models:
            fix = "Add one to the catalog, or run `llamaserve pull`"
            return UnknownModel(f"There are no models. {fix}.{hint}{source}", "model")
        shown = list(self.models)[:_MAX_NAMES_SHOWN]
        more = f" and {len(self.models) - len(shown)} more" if len(self.models) > len(shown) else ""
        return UnknownModel(
            f"The model {name!r} does not exist.{did_you_mean(name, self.models)}{hint} "
            f"The known models are: {', '.join(shown)}{more}.{source}",
            "model",
        )

    def get(self, name: str) -> ModelSpec | None:
        """Returns the model with this name, alias or repo, in any case of letters, or None."""
        if name in self.models:
            return self.models[name]
        # Ollama's clients add `:latest` or leave it out, and put `hf.co/` before a repo or its own host before a name.
        folded = name.casefold()
        bare = OLLAMA_HOST.sub("", folded)
        spellings = [folded, bare, bare.removesuffix(":latest"), f"{bare}:latest"]
        with suppress(ValueError):
            spellings.append(str(RepoRef.parse(name[: 10 * MAX_NAME_LENGTH])).casefold())
        return next((self._by_folded_name[each] for each in spellings if each in self._by_folded_name), None)

    @cached_property
    def _by_folded_name(self) -> dict[str, ModelSpec]:
        # What comes later wins: a name over an alias over a repo, and among equals the first model.
        specs = list(self.models.values())[::-1]
        repos = {spec.hf.casefold(): spec for spec in specs if spec.hf}
        aliases = {alias.casefold(): spec for spec in specs for alias in spec.aliases}
        return repos | aliases | {spec.name.casefold(): spec for spec in specs}


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest choice, with a space before it, or "" when none is near."""
    nearest = difflib.get_close_matches(word[:MAX_NAME_LENGTH].lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def suggest_key(key: str, known: Collection[str]) -> str:
    """Returns a sentence that offers the nearest known key or else lists them all, with a space before it."""
    return did_you_mean(key, known) or f" The keys are: {', '.join(known)}."
