"""What a GGUF says about itself, as the engine understands it. A key such as ".rope.x" follows the architecture."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import llama_cpp
from pydantic import BaseModel, ValidationError

from llamaserve.core.errors import BadModelFile
from llamaserve.core.model.info import PREFIX_KEY, ModelInfo, ModelKind, Positions, SpecialToken, VocabularyInfo
from llamaserve.core.model.spec import Pooling, Rope
from llamaserve.core.sampling import Sampling
from llamaserve.llama.loading.header import Header
from llamaserve.llama.loading.model import POOLING_TYPES, Model

Settings = TypeVar("Settings", bound=BaseModel)
Vocab = llama_cpp.llama_vocab_p

_SIGN = r"[\u25a0-\u301b]"  # shapes, arrows and brackets
# Such as <end_of_turn>, <|end of text|>, [/INST], <<SYS>> and ◁think▷.
_MARKER_SHAPE = re.compile(
    rf"<[^\s<>]*[^\W\d_][^\s<>]*>|<\|[\w ]+\|>|\[[|/]?[A-Za-z_]{{3,}}\|?\]|<</?SYS>>|{_SIGN}/?[A-Za-z_]{{3,}}{_SIGN}"
)
_LONGEST_WINDOW = 2**24
_CONTROL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ORDINARY = llama_cpp.LLAMA_TOKEN_ATTR_NORMAL | llama_cpp.LLAMA_TOKEN_ATTR_UNUSED
_SAMPLING_KEYS = {
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    **{key: key for key in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{key: key for key in ("mirostat", "mirostat_tau", "mirostat_eta")},
}


def describe_open(path: Path, model: Model, header: Header) -> ModelInfo:
    """Returns the facts about a model that is open, or raises BadModelFile if it can't be served."""
    vocab = llama_cpp.llama_model_get_vocab(model)
    assert vocab
    if flaw := _why_unusable(model, vocab):
        raise BadModelFile(f"{path} can't be served: {flaw}. Choose another file.")
    sampling = {field: header.metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING_KEYS.items()}
    kind = _kind(model, header)
    return ModelInfo(
        architecture=header.architecture,
        kind=kind,
        trained_context=llama_cpp.llama_model_n_ctx_train(model),
        vocabulary=_vocabulary(vocab, header),
        template=header.get("tokenizer.chat_template", str) or None,
        tool_template=header.get("tokenizer.chat_template.tool_use", str) or None,
        sampling=_keep_valid(Sampling, sampling),
        rope=_rope(header),
        positions=_positions(model, header),
        embedding_width=llama_cpp.llama_model_n_embd_out(model),
        parameters=llama_cpp.llama_model_n_params(model),
        quantization=_quantization(model),
        file_bytes=header.file_bytes,
        name=header.get("general.name", str) or "",
        pooling=_pooling(header) if kind == "embedding" else None,
        prefixes=_prefixes(header),
    )


def _why_unusable(model: Model, vocab: Vocab) -> str | None:
    """Returns the fault of a file that the engine would load, only to abort or talk nonsense later."""
    if llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
        return "it has no tokenizer"
    if llama_cpp.llama_vocab_get_add_bos(vocab) and llama_cpp.llama_vocab_bos(vocab) < 0:
        return "it asks for a BOS token and has none"
    if llama_cpp.llama_model_n_ctx_train(model) < 1:
        return "its context length is not a positive number"
    if not 0 <= llama_cpp.llama_model_n_swa(model) <= _LONGEST_WINDOW:
        return "its sliding window has an impossible length"
    if llama_cpp.llama_model_is_diffusion(model):
        return "it is a diffusion model"
    if llama_cpp.llama_model_has_encoder(model) and llama_cpp.llama_model_has_decoder(model):
        return "it is an encoder-decoder model"
    return None


def _kind(model: Model, header: Header) -> ModelKind:
    pooling = header.get(".pooling_type", int)
    has_classifier = "cls.output.weight" in header.tensors or (not pooling and "cls.weight" in header.tensors)
    if (
        pooling == llama_cpp.LLAMA_POOLING_TYPE_RANK
        or has_classifier
        or "tokenizer.chat_template.rerank" in header.metadata
    ):
        return "rerank"
    if pooling or header.get(".attention.causal", bool) is False or not llama_cpp.llama_model_has_decoder(model):
        return "embedding"
    return "chat"


def _pooling(header: Header) -> Pooling | None:
    named = header.get(".pooling_type", int)
    return next((pooling for pooling, number in POOLING_TYPES.items() if number == named), None)


def _prefixes(header: Header) -> dict[str, str]:
    """Returns the embedding prefixes that our converter stored, by input type."""
    return {
        key.removeprefix(PREFIX_KEY): text
        for key, text in header.metadata.items()
        if key.startswith(PREFIX_KEY) and isinstance(text, str)
    }


def _positions(model: Model, header: Header) -> Positions:
    """Returns how the model encodes positions."""
    if "position_embd.weight" in header.tensors:
        return "learned"
    if llama_cpp.llama_model_rope_type(model) == llama_cpp.LLAMA_ROPE_TYPE_NONE:
        return "other"
    if "rope_factors_long.weight" in header.tensors:
        return "long_rope"
    return "rope_factors" if "rope_freqs.weight" in header.tensors else "rope"


def _rope(header: Header) -> Rope:
    values = {
        "scaling": header.get(".rope.scaling.type", str),
        "factor": header.get(".rope.scaling.factor", float) or header.get(".rope.scale_linear", float),
        "original_context": header.get(".rope.scaling.original_context_length", int),
        "base": header.get(".rope.freq_base", float),
    }
    return _keep_valid(Rope, values)


def _keep_valid(settings: type[Settings], values: dict[str, Any]) -> Settings:
    """Returns settings made of those values that are valid. A file's wrong value is left out."""
    valid = {}
    for name, value in values.items():
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # as it was written, before it became 32 bits
        if value is not None:
            with suppress(ValidationError):
                settings(**{name: value})  # raises if the value is not valid
                valid[name] = value
    return settings(**valid)


def _quantization(model: Model) -> str:
    name = llama_cpp.llama_ftype_name(llama_cpp.llama_model_ftype(model)).decode()
    short = re.search(r"\b([A-Z]+\d\w*)(?: - ([SML])[a-z]+)?", name)  # "Q4_K - Medium" is known as Q4_K_M
    return "_".join(filter(None, short.groups())) if short else "unknown"


def _vocabulary(vocab: Vocab, header: Header) -> VocabularyInfo:
    """Collects the special tokens: those that the file marks or names, and those that look like a marker."""
    size = llama_cpp.llama_vocab_n_tokens(vocab)
    texts = [llama_cpp.llama_vocab_get_text(vocab, id) for id in range(size)]
    attributes = [llama_cpp.llama_vocab_get_attr(vocab, id) for id in range(size)]
    special: dict[str, SpecialToken] = {}

    def add(id: object) -> SpecialToken | None:
        if not isinstance(id, int) or not 0 <= id < size:
            return None
        token = _special_token(vocab, id, texts[id], attributes[id])
        if token.text:
            special.setdefault(token.text, token)
        return token

    for id, (text, attribute) in enumerate(zip(texts, attributes, strict=True)):
        is_marked = attribute & (_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        if is_marked or (attribute & _ORDINARY and _MARKER_SHAPE.fullmatch(text.decode(errors="replace"))):
            add(id)
    infill = {
        "prefix": llama_cpp.llama_vocab_fim_pre(vocab),
        "suffix": llama_cpp.llama_vocab_fim_suf(vocab),
        "middle": llama_cpp.llama_vocab_fim_mid(vocab),
        "repo": llama_cpp.llama_vocab_fim_rep(vocab),
        "separator": llama_cpp.llama_vocab_fim_sep(vocab),
    }
    end_ids = [id for id in range(size) if llama_cpp.llama_vocab_is_eog(vocab, id)]
    return VocabularyInfo(
        size=size,
        special=special,
        bos=add(llama_cpp.llama_vocab_bos(vocab)),
        eos=add(llama_cpp.llama_vocab_eos(vocab)),
        adds_bos=llama_cpp.llama_vocab_get_add_bos(vocab),
        end_of_generation=tuple(filter(None, map(add, end_ids))),
        listed_eos=tuple(filter(None, map(add, header.get("tokenizer.ggml.eos_token_ids", list) or ()))),
        infill={role: token for role, id in infill.items() if (token := add(id))},
        longest_token=max(map(len, texts), default=1),
    )


def _special_token(vocab: Vocab, id: int, text: bytes, attribute: int) -> SpecialToken:
    kind: Literal["control", "user_defined", "normal"] = "normal"
    if attribute & _CONTROL:
        kind = "control"
    elif attribute & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED:
        kind = "user_defined"
    elif not text.isascii():
        # This is a marker that the file types as a normal token. Byte-level BPE may store its text encoded, as "Ġ" for
        # a space, so the engine is asked to decode it. Where that fails, the text was stored plain.
        buffer = ctypes.create_string_buffer(len(text))
        length = llama_cpp.llama_token_to_piece(vocab, llama_cpp.llama_token(id), buffer, len(buffer), 0, True)
        text = buffer.raw[:length] if length > 0 else text
    return SpecialToken(id, text.decode(errors="replace"), kind)
