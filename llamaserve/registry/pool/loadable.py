"""A catalog entry with its files, and what decides whether two can share a worker."""

import hashlib
from dataclasses import dataclass, field

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import LOAD_KEYS, ModelSpec


@dataclass(frozen=True)
class Loadable:
    """What a request needs loaded. Making one reads the disk, so do that on a thread."""

    spec: ModelSpec
    files: ModelFiles
    identity: tuple[object, ...] = field(init=False)
    adapter_digests: tuple[bytes, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", self.files.identity())
        digests = (hashlib.sha256(ascii(each.identity()).encode()).digest() for each in self.files.adapters)
        object.__setattr__(self, "adapter_digests", tuple(digests))

    @property
    def settings(self) -> dict[str, object]:
        """The values of the entry that affect a load. A named drafter is told apart by its files."""
        draft = self.spec.draft if self.spec.draft in ("auto", "none") else "named"
        return {key: getattr(self.spec, key) for key in LOAD_KEYS} | {"draft": draft}

    def loads_like(self, other: "Loadable") -> bool:
        """Returns whether one worker can serve both."""
        return self.identity == other.identity and self.settings == other.settings

    def reload_reason(self, old: "Loadable") -> str:
        """Returns the words for the log that say why this needs another load than `old`."""
        keys = ", ".join(f"`{key}`" for key, value in self.settings.items() if value != old.settings[key])
        return f"since {keys} changed in its catalog entry" if keys else "since its files have changed"
