"""A prompt on its way to the tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Verbatim:
    """Text that is spelled with ordinary tokens, even when it is a marker's name."""

    text: str


@dataclass(frozen=True, slots=True)
class Prompt:
    parts: tuple[str | int | Verbatim, ...]  # a str may hold control tokens; an int is a token id
    add_bos: bool = True  # start with one BOS where the vocabulary asks for it, unless the parts already do
    add_eos: bool = False  # end with EOS or SEP where the vocabulary asks for it
