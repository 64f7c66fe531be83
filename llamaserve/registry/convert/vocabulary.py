"""Carries a repo's tokenizer.json, special tokens and chat templates into a GGUF."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf

from llamaserve.registry.convert.refusals import reading, unsupported
from llamaserve.registry.convert.safetensors_folder import SafetensorsFolder
from llamaserve.registry.convert.tokenizers import check_wordpiece, pretokenizer_name, read_unigram

_MARKER = re.compile(r"<[|｜].*[|｜]>")  # repos often forget to call these special
_PADDING_SCORE = -1e9  # so low that a row that pads the table is never chosen, even if a text has its name


def add_bpe(out: gguf.GGUFWriter, folder: SafetensorsFolder, size: int) -> None:
    with reading("tokenizer.json"):
        tokenizer = folder.json("tokenizer.json")
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre(pretokenizer_name(tokenizer))
        _add_tokens(out, tokenizer["model"]["vocab"], tokenizer, size)
    with reading("tokenizer_config.json"):
        special = gguf.SpecialVocab(folder.path, load_merges=True, n_vocab=size)
        special.add_special_token.setdefault("bos", False)  # or the engine guesses from the pre-tokenizer's name
        special.chat_template = _template_files(folder.path) or special.chat_template
        special.add_to_gguf(out, quiet=True)


def add_wordpiece(out: gguf.GGUFWriter, folder: SafetensorsFolder, size: int) -> None:
    with reading("tokenizer.json"):
        tokenizer = folder.json("tokenizer.json")
        check_wordpiece(tokenizer)
        model, normalizer = tokenizer["model"], tokenizer["normalizer"]
        out.add_tokenizer_model("bert")
        lowercase, strip_accents = bool(normalizer.get("lowercase", True)), normalizer.get("strip_accents")
        out.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
        out.add_bool("tokenizer.ggml.normalizer.strip_accents", lowercase if strip_accents is None else strip_accents)
        # WordPiece marks the pieces that continue a word; the engine marks those that start one.
        pieces = {text[2:] if text.startswith("##") else f"▁{text}": id for text, id in model["vocab"].items()}
        _add_tokens(out, pieces, tokenizer, size)
        out.add_unk_token_id(model["vocab"][model["unk_token"]])
    with reading("tokenizer_config.json"):
        names = folder.json("tokenizer_config.json", {})
        for role, add in ("cls", out.add_bos_token_id), ("sep", out.add_sep_token_id), ("pad", out.add_pad_token_id):
            name = names.get(f"{role}_token") or f"[{role.upper()}]"
            add(model["vocab"][name if isinstance(name, str) else name["content"]])
    # The engine's words for "[CLS] a [SEP] b [SEP]".
    out.add_add_bos_token(True)
    out.add_add_eos_token(True)
    out.add_add_sep_token(False)


def add_unigram(out: gguf.GGUFWriter, folder: SafetensorsFolder, size: int) -> None:
    with reading("tokenizer.json"):
        tokenizer = folder.json("tokenizer.json")
        unigram, vocab = read_unigram(tokenizer), tokenizer["model"]["vocab"]
        pieces = {text: id for id, (text, _) in enumerate(vocab)}
        out.add_tokenizer_model("t5")
        _add_tokens(out, pieces, tokenizer, size)
        scores = {id: float(vocab[id][1]) for id in pieces.values()}
        out.add_token_scores([scores.get(id, _PADDING_SCORE) for id in range(size)])
        if unigram.character_map:
            out.add_precompiled_charsmap(unigram.character_map)
        out.add_add_space_prefix(unigram.adds_space)
        out.add_remove_extra_whitespaces(unigram.merges_spaces)
        ids = pieces | {added["content"]: added["id"] for added in tokenizer.get("added_tokens", ())}
        out.add_unk_token_id(int(tokenizer["model"]["unk_id"]))
        if unigram.bos:
            out.add_bos_token_id(ids[unigram.bos])
        out.add_eos_token_id(ids[unigram.eos])
        out.add_sep_token_id(ids[unigram.eos])
    out.add_add_bos_token(bool(unigram.bos))
    out.add_add_eos_token(True)
    out.add_add_sep_token(unigram.doubles_eos)


def _add_tokens(out: gguf.GGUFWriter, pieces: Mapping[str, int], tokenizer: Mapping[str, Any], size: int) -> None:
    """Adds the text and the type of each of the `size` token ids."""
    known = {id: (text, gguf.TokenType.NORMAL) for text, id in pieces.items()}
    for added in tokenizer.get("added_tokens", ()):
        control = added.get("special") or _MARKER.fullmatch(added["content"])
        known[added["id"]] = added["content"], gguf.TokenType.CONTROL if control else gguf.TokenType.USER_DEFINED
    if max(known) >= size:
        raise unsupported(f"its tokenizer has the token id {max(known)}, but its weights only {size} rows")
    # Weights are often padded past the tokenizer's last id.
    tokens = [known.get(id) or (f"[PAD{id}]", gguf.TokenType.UNUSED) for id in range(size)]
    out.add_token_list([text.encode() for text, _ in tokens])
    out.add_token_types([kind for _, kind in tokens])


def _template_files(folder: Path) -> list[dict[str, str]]:
    """Returns the chat templates in the folder's .jinja files, which Transformers prefers to tokenizer_config.json."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files["default"] = folder / "chat_template.jinja"
    if not files["default"].exists():
        return []
    return [{"name": name, "template": path.read_text(encoding="utf-8")} for name, path in files.items()]
