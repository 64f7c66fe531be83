"""Reads a model's name, from a file's name or its metadata, and tells whether two names are of one family."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from llamaserve.registry.downloads.quants import without_quant
from llamaserve.registry.gguf_file import model_stem

# Words for a file's role or format, and the names of the folders that models are converted from.
_FILLERS = frozenset(
    {"MMPROJ", "PROJECTOR", "VISION", "ENCODER", "MTP", "HEAD", "DRAFT", "ASSISTANT", "GGML", "GGUF", "I1", "IMAT"}
    | {"IMATRIX", "MODEL", "MODELS", "HF", "MERGED", "CHECKPOINT", "OUTPUT", "FINAL", "TMP", "UNNAMED"}
)
# Words that many families share.
_VARIANTS = frozenset({"IT", "INSTRUCT", "CHAT", "BASE", "THINKING", "QAT", "VL", "V", "FIXED", "NEW", "COPY"})
_COMMIT = re.compile(r"[0-9A-F]{32,}")
_SIZE = re.compile(r"(?<![A-Z0-9])(?:[AE]|\d+X)?\d+(?:\.\d+)?[BM](?![A-Z0-9])")
_WORD_AND_VERSION = re.compile(r"([^\W\d_]+)([\W\d_]*)")


class Word(NamedTuple):
    text: str
    version: str  # the digits that follow it: "35" in Qwen3.5

    def matches(self, other: "Word") -> bool:
        return self.text == other.text and (self.version == other.version or not self.version or not other.version)


@dataclass(frozen=True)
class ModelName:
    key: str  # the same for all the files of one model: the name without its quant, its role and its punctuation
    words: tuple[Word, ...]  # those that may name a family. Empty for a name such as "mmproj-model-f16".
    sizes: frozenset[str]  # such as "4B"

    def is_related(self, other: "ModelName") -> bool:
        """Whether either name's first word is in the other. A publisher or a fine-tune may put its own in front."""
        return self._starts_with_word_of(other) or other._starts_with_word_of(self)

    def _starts_with_word_of(self, other: "ModelName") -> bool:
        return bool(self.words) and any(self.words[0].matches(word) for word in other.words)


@functools.lru_cache(4096)
def parse_name(text: str) -> ModelName:
    name = _COMMIT.sub(" ", without_quant(text))
    name = re.sub(r"[^\W_]+", lambda word: "" if word[0] in _FILLERS else word[0], name)
    found = _WORD_AND_VERSION.findall(_SIZE.sub(" ", name))
    words = tuple(Word(word, re.sub(r"\D", "", rest)) for word, rest in found if word not in _VARIANTS)
    return ModelName(re.sub(r"[\W_]", "", name), words, frozenset(_SIZE.findall(name)))


def name_of_file(file: str) -> ModelName:
    return parse_name(model_stem(file))
