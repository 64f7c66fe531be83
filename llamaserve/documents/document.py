"""What a document is read into, and how every format writes what is not plain text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from llamaserve.core.errors import LimitExceeded

MOST_CHARACTERS = 5_000_000  # about 2,000 pages, which is more than any model's context


@dataclass(frozen=True)
class Document:
    pages: tuple[str, ...]  # a format without pages has one
    scans: tuple[int, ...] = ()  # the numbers, from 1, of the pages that only a model with vision can read
    left_out: tuple[str, ...] = ()  # what the text lacks, as in "3 pictures"

    @property
    def text(self) -> str:
        return "\n\n".join(self.pages)


def within_limit(texts: Iterable[str]) -> Iterator[str]:
    """Yields the texts, and raises as soon as they have too many characters in all."""
    characters = 0
    for text in texts:
        characters += len(text)
        if characters > MOST_CHARACTERS:
            raise LimitExceeded(f"is too large: it has more than {MOST_CHARACTERS:,} characters. Attach a part of it.")
        yield text


def table_row(cells: Iterable[str]) -> str:
    """Returns one line of a Markdown table."""
    return "| " + " | ".join(cell.strip().replace("|", r"\|").replace("\n", "<br>") for cell in cells) + " |"


def labelled(label: str, text: str = "") -> str:
    """Returns something that stands beside the running text, as in "[Comment by Ann: Too late]"."""
    return f"[{label}: {text.strip()}]" if text.strip() else f"[{label}]"


def comment(author: str | None, text: str, kind: str = "Comment") -> str:
    return labelled(f"{kind} by {author}" if author else kind, text)


def checkbox(is_checked: bool) -> str:
    return "checked" if is_checked else "not checked"


def counted(counts: dict[str, int]) -> tuple[str, ...]:
    """Returns phrases such as "1 picture" and "2 attached files" for the counts that are not zero."""
    return tuple(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
