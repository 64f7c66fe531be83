"""What a model has read or is to read. Caches, drafts and penalties compare and cut it only through these methods."""

from dataclasses import dataclass, field

_STRIDE = 256


@dataclass(slots=True)
class Tokens:
    ids: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text_ids(self) -> list[int]:
        """The ids that stand for text, which drafts and penalties read."""
        return self.ids

    def position(self, length: int) -> int:
        """The engine's position for the token that follows the first `length`. Text takes one position a token."""
        return length

    def boundary(self, length: int) -> int:
        """The longest prefix within `length` at which these may be cut. Text may be cut anywhere."""
        return min(length, len(self.ids))

    def prefix(self, length: int) -> "Tokens":
        return Tokens(self.ids[: self.boundary(length)])

    def copy(self) -> "Tokens":
        return self.prefix(len(self))

    def common_prefix(self, other: "Tokens") -> int:
        first, second = self.ids, other.ids
        limit, length = min(len(first), len(second)), 0
        while length + _STRIDE <= limit and first[length : length + _STRIDE] == second[length : length + _STRIDE]:
            length += _STRIDE
        while length < limit and first[length] == second[length]:
            length += 1
        return length

    def starts_with(self, other: "Tokens") -> bool:
        return self.common_prefix(other) == len(other)
