"""A model's input: token ids, pictures and adapters. Caches compare and cut it only through these methods."""

from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest

MEDIA_ID = -1  # stands for one row of a picture
_STRIDE = 256  # tokens that are compared at once, since slices compare much faster than a loop

AdapterSet = tuple[tuple[bytes, float], ...]  # the digest and the scale of each LoRA adapter


@dataclass(frozen=True, slots=True)
class Media:
    """A picture, or one tile of it: a run of embedding rows that the model takes in place of tokens."""

    start: int
    length: int
    positions: int  # fewer than its rows, under M-RoPE
    key: bytes  # names the pixels, the tile and the projector
    is_causal: bool = field(default=True, compare=False)  # or else it must be prefilled in one step

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(slots=True)
class Tokens:
    """Everything that a KV cache depends on. A prefix never ends inside a picture, though a slot's tokens may."""

    ids: list[int] = field(default_factory=list)
    media: tuple[Media, ...] = ()
    adapters: AdapterSet = ()  # under another set, the same ids leave another state

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def text_ids(self) -> list[int]:
        """The ids that stand for text, for drafts and penalties."""
        return [id for id in self.ids if id != MEDIA_ID] if self.media else self.ids

    def next_media(self, length: int) -> Media | None:
        """Returns the first picture that does not lie wholly within the first `length` tokens."""
        return next((media for media in self.media if media.end > length), None) if self.media else None

    def position(self, length: int) -> int:
        """Returns the engine's position for the token that follows the first `length`."""
        return length - sum(media.length - media.positions for media in self.media if media.end <= length)

    def boundary(self, length: int) -> int:
        """Returns `length`, or the start of the picture that a cut there would split."""
        length = min(length, len(self.ids))
        media = self.next_media(length)
        return min(length, media.start) if media else length

    def prefix(self, length: int) -> "Tokens":
        length = self.boundary(length)
        return Tokens(self.ids[:length], tuple(takewhile(lambda media: media.end <= length, self.media)), self.adapters)

    def copy(self) -> "Tokens":
        return Tokens(self.ids.copy(), self.media, self.adapters)

    def prepended(self, ids: list[int]) -> "Tokens":
        moved = tuple(replace(media, start=media.start + len(ids)) for media in self.media)
        return Tokens(ids + self.ids, moved, self.adapters)

    def extend(self, ids: list[int], media: Media | None = None) -> None:
        """Appends ids, which stand for all or a part of `media` if that is given."""
        if media and media.start == len(self.ids):
            self.media += (media,)
        self.ids += ids

    def common_prefix(self, other: "Tokens") -> int:
        """Returns how many leading tokens leave the same KV cache in both."""
        if self.adapters != other.adapters:
            return 0
        first, second = self.ids, other.ids
        limit, length = min(len(first), len(second)), 0
        for pair in zip_longest(self.media, other.media):
            if pair[0] != pair[1]:
                limit = min(limit, *(media.start for media in pair if media))
                break
        while length + _STRIDE <= limit and first[length : length + _STRIDE] == second[length : length + _STRIDE]:
            length += _STRIDE
        while length < limit and first[length] == second[length]:
            length += 1
        return self.boundary(length)

    def starts_with(self, other: "Tokens") -> bool:
        return self.common_prefix(other) == len(other)
