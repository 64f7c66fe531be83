"""Regular expressions that find markers in text."""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix

from llamaserve.core.model.info import VocabularyInfo

# What a marker looks like, for those that the vocabulary lacks.
SHAPE = r"<<?[^<>\s]{1,60}>>?|<\|\w[\w ]{1,60}\|>|\[\|[^\[\]\s]{1,60}\|\]|\[/?[A-Z_]{3,60}\]"


def marker_token_texts(vocabulary: VocabularyInfo) -> list[str]:
    """Returns the special tokens' texts, without the blanks and words ("user") that some vocabularies list."""
    tokens = vocabulary.special.values()
    return [t.text for t in tokens if t.text.strip() and (t.type == "control" or not t.text.strip().isalnum())]


def common_prefix(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071  (these are not paths)


def any_of(texts: Iterable[str]) -> str:
    """Returns a regex for the longest of these texts. It is a trie, as a vocabulary can have thousands of markers."""
    ordered = sorted(set(texts))
    if not ordered:
        return "(?!)"
    shared = common_prefix(*ordered)
    rests = [text[len(shared) :] for text in ordered if text != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(any_of(group) for _, group in groupby(rests, lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if ordered[0] == shared else ''}"
