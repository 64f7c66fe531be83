"""A catalog entry with its files, and what decides whether two can share a worker."""

import hashlib
from dataclasses import dataclass, field

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import LOAD_KEYS, ModelSpec


@dataclass(frozen=True)
class Loadable:
    """Making one reads the disk, so that belongs on a thread."""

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
        draft = self.spec.draft if self.spec.draft in ("auto", "none") else "named"
        return {key: getattr(self.spec, key) for key in LOAD_KEYS} | {"draft": draft}

    def loads_like(self, other: "Loadable") -> bool:
        return self.identity == other.identity and self.settings == other.settings

    def change_from(self, old: "Loadable") -> str:
        """Why it needs a new load."""
        keys = ", ".join(f"`{key}`" for key, value in self.settings.items() if value != old.settings[key])
        return f"since {keys} changed in its catalog entry" if keys else "since its files have changed"
