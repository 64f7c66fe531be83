"""Decides whether the engine can tokenize as a tokenizer.json says, and under which name.

The engine has a fixed set of ways to split text before BPE, and a GGUF picks one by name. A wrong name raises no error
and only makes the model worse, so the patterns themselves are compared, and a tokenizer that matches none is refused.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from llamaserve.registry.convert.config import BertConfig, TransformerConfig
from llamaserve.registry.convert.refusals import reading, unsupported

_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{_DIGIT}|{_SYMBOLS}[\r\n/]*|{_SPACES}"

# By the patterns in order, and whether a word that is in the vocabulary skips the merges.
_NAMES: Mapping[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


class Unigram(NamedTuple):
    """SentencePiece's own settings, as the engine takes them."""

    character_map: bytes  # its normalisation
    adds_space: bool
    merges_spaces: bool
    bos: str | None
    eos: str
    doubles_eos: bool  # between the texts of a pair


def is_unigram(tokenizer: Mapping[str, Any]) -> bool:
    return bool(tokenizer["model"].get("type") == "Unigram")


def check_tokenizer(config: TransformerConfig, folder: Path) -> None:
    """Raises if the engine can't follow the folder's tokenizer.json. It needs no weights."""
    with reading("tokenizer.json"):
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        if not isinstance(config, BertConfig):
            pretokenizer_name(tokenizer)
        elif is_unigram(tokenizer):
            read_unigram(tokenizer)
        else:
            check_wordpiece(tokenizer)


def read_unigram(tokenizer: Mapping[str, Any]) -> Unigram:
    if tokenizer["model"].get("byte_fallback"):
        raise unsupported("its Unigram vocabulary falls back to bytes, which the engine's can't")
    character_map = b""
    adds_space = None  # until a Metaspace step says
    merges_spaces = False
    for step in (*_flatten_steps(tokenizer.get("normalizer")), *_flatten_steps(tokenizer.get("pre_tokenizer"))):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": encoded} if not character_map:
                character_map = base64.b64decode(encoded or "", validate=True)
            case {"type": "WhitespaceSplit"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
                merges_spaces = True
            case {"type": "Strip"}:
                pass  # spaces at the ends go when the engine merges spaces
            case {"type": "Metaspace", "replacement": "▁"}:
                adds_space = step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
            case _:
                raise unsupported(f"its tokenizer has a {step['type']!r:.40} step that the engine can't follow")
    if adds_space is None or (merges_spaces and not adds_space):
        raise unsupported("its tokenizer splits text in a way that the converter doesn't know")
    return Unigram(character_map, bool(adds_space), merges_spaces, *_read_bos_and_eos(tokenizer.get("post_processor")))


def _read_bos_and_eos(processor: Mapping[str, Any] | None) -> tuple[str | None, str, bool]:
    """Returns the tokens before and after a text, and whether the latter stands twice between a pair of texts."""
    match processor:
        case {"type": "RobertaProcessing", "cls": [str(bos), _], "sep": [str(eos), _]}:
            return bos, eos, True
        case {"type": "TemplateProcessing", "single": list(single), "pair": list(pair)}:
            match [item["SpecialToken"]["id"] if "SpecialToken" in item else None for item in single]:
                case [str(bos), None, str(eos)]:
                    return bos, eos, len(pair) == 6
                case [None, str(eos)]:
                    return None, eos, len(pair) == 5
    raise unsupported("its tokenizer puts tokens around a text in a way that the engine can't")


def check_wordpiece(tokenizer: Mapping[str, Any]) -> None:
    match tokenizer:
        case {"model": {"continuing_subword_prefix": "##"}, "normalizer": {"type": "BertNormalizer"}}:
            return
    raise unsupported("its vocabulary is neither BERT's WordPiece nor Unigram")


def pretokenizer_name(tokenizer: Mapping[str, Any]) -> str:
    """Returns the engine's name for the way in which a BPE tokenizer splits text. Raises if it has none."""
    if tokenizer["model"].get("byte_fallback") or not tokenizer["model"].get("merges"):
        raise unsupported("its vocabulary is not byte-level BPE (it may be SentencePiece)")
    # The engine doesn't normalise for BPE. NFC is let through, since nearly all text is in that form already.
    if unknown := [step["type"] for step in _flatten_steps(tokenizer.get("normalizer")) if step["type"] != "NFC"]:
        raise unsupported(f"its tokenizer rewrites text with {unknown[0]!r:.40}, which the engine can't")
    splitters = list(_flatten_steps(tokenizer.get("pre_tokenizer")))
    patterns = tuple(pattern for splitter in splitters for pattern in _split_patterns(splitter))
    name = _NAMES.get((patterns, bool(tokenizer["model"].get("ignore_merges"))))
    if name is None or splitters[-1]["type"] != "ByteLevel":
        raise unsupported("its tokenizer splits text in a way that the converter doesn't know")
    return name


def _flatten_steps(stage: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """Flattens a normalizer or a pre-tokenizer, either of which may be a sequence of others."""
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("pretokenizers") or stage.get("normalizers") or ():
            yield from _flatten_steps(inner)
    elif stage:
        yield stage


def _split_patterns(splitter: Mapping[str, Any]) -> list[str]:
    match splitter:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if splitter.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": {"Regex": str(pattern)},
            "behavior": "Removed",
            "invert": True,
        }:
            return [pattern]
    raise unsupported(f"its tokenizer has a {splitter['type']!r:.40} step that the engine can't follow")
