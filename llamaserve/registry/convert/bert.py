"""Converts BERT and XLM-RoBERTa: embedding models, and cross-encoders that rerank."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf

from llamaserve.core.model.info import PREFIX_KEY
from llamaserve.registry.convert.config import BertConfig
from llamaserve.registry.convert.refusals import reading, unsupported
from llamaserve.registry.convert.safetensors_folder import SafetensorsFolder, Tensor
from llamaserve.registry.convert.tokenizers import is_unigram
from llamaserve.registry.convert.vocabulary import add_unigram, add_wordpiece

_POOLING: Mapping[str, gguf.PoolingType] = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


def add_metadata(out: gguf.GGUFWriter, folder: SafetensorsFolder, config: BertConfig) -> None:
    out.add_layer_norm_eps(config.layer_norm_eps)
    out.add_causal_attention(False)
    if config.reranks:
        out.add_pooling_type(gguf.PoolingType.RANK)
        out.add_classifier_output_labels(list(config.id2label.values()))
    else:
        prefixes = _prefixes(folder)
        out.add_pooling_type(_pooling(folder, has_prefix=any(prefixes.values())))
        for input_type, text in prefixes.items():
            out.add_key_value(PREFIX_KEY + input_type, text, gguf.GGUFValueType.STRING)  # add_string skips ""
    out.add_token_type_count(config.type_vocab_size)  # the first key of the vocabulary, where a quick read stops
    with reading("tokenizer.json"):
        has_unigram = is_unigram(folder.json("tokenizer.json"))
    if has_unigram and config.reranks and config.type_vocab_size > 1:
        raise unsupported("it is a reranker with two segments, which are told apart only with a WordPiece vocabulary")
    add_vocabulary = add_unigram if has_unigram else add_wordpiece
    add_vocabulary(out, folder, config.vocab_size)


def tensors(folder: SafetensorsFolder, config: BertConfig) -> Iterator[Tensor]:
    """Yields the GGUF's tensors, each mapped from its name in Transformers."""
    width, inner = config.hidden_size, config.intermediate_size
    root = config.root if f"{config.root}embeddings.word_embeddings.weight" in folder.shapes else ""

    def table(name: str, source: str, rows: int, exact: bool = False) -> Tensor:
        return folder.tensor(f"{name}.weight", f"{root}embeddings.{source}.weight", (rows, width), exact=exact)

    yield table("token_embd", "word_embeddings", config.vocab_size)
    positions = table("position_embd", "position_embeddings", config.max_position_embeddings, exact=True)
    yield dataclasses.replace(
        positions, shape=(config.context, width), read=lambda: positions.read()[config.first_position :]
    )
    yield table("token_types", "token_type_embeddings", config.type_vocab_size, exact=True)
    yield from folder.weight_and_bias("token_embd_norm", f"{root}embeddings.LayerNorm", (width,))
    for layer in range(config.num_hidden_layers):
        for name, source, shape in (
            ("attn_q", "attention.self.query", (width, width)),
            ("attn_k", "attention.self.key", (width, width)),
            ("attn_v", "attention.self.value", (width, width)),
            ("attn_output", "attention.output.dense", (width, width)),
            ("attn_output_norm", "attention.output.LayerNorm", (width,)),
            ("ffn_up", "intermediate.dense", (inner, width)),
            ("ffn_down", "output.dense", (width, inner)),
            ("layer_output_norm", "output.LayerNorm", (width,)),
        ):
            yield from folder.weight_and_bias(f"blk.{layer}.{name}", f"{root}encoder.layer.{layer}.{source}", shape)
    if config.reranks:
        # The engine's head is dense, tanh, dense, which is just BERT's pooler and then its classifier.
        dense, classifier = (name.replace(config.root, root) for name in config.head)
        yield from folder.weight_and_bias("cls", dense, (width, width), exact=True)
        yield from folder.weight_and_bias("cls.output", classifier, (1, width), exact=True)


def _prefixes(folder: SafetensorsFolder) -> dict[str, str]:
    """Returns the prompts that sentence-transformers puts before a query, before a document, and by default."""
    name = "config_sentence_transformers.json"
    with reading(name):
        settings = folder.json(name, {})
        prompts, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
        found = {"default": prompts[default]} if default else {}
        for input_type, names in (("query", ["query"]), ("document", ["document", "passage", "corpus"])):
            # The library saves an empty `document` beside a repo's own `passage`, so a text comes before none.
            texts = [prompts[each] for each in names if prompts.get(each) is not None]
            if texts:
                found[input_type] = next(filter(None, texts), "")
        if not all(isinstance(text, str) for text in found.values()):
            raise ValueError("a prompt is not a text")
    return found


def _pooling(folder: SafetensorsFolder, *, has_prefix: bool) -> gguf.PoolingType:
    """Returns how sentence-transformers pools the tokens' vectors. It takes the mean when nothing is said."""
    with reading("modules.json"):
        modules = folder.json("modules.json", [])
        folders = {module["type"].rpartition(".")[2]: Path(module["path"]).name for module in modules}
    if extra := sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise unsupported(f"its vectors pass through a further {extra[0]!r:.40} module")
    if "Pooling" not in folders:
        return gguf.PoolingType.MEAN
    name = f"{folders['Pooling']}/config.json"
    with reading(name):
        settings = folder.json(name)
        flags = [key.removeprefix("pooling_mode_") for key in settings if "pooling_mode_" in key and settings[key]]
        mode = str(settings.get("pooling_mode") or " and ".join(flags))
    if mode not in _POOLING:
        raise unsupported(f"it pools by {mode!r:.80}, and the engine only by the mean, the first or the last token")
    if has_prefix and _POOLING[mode] == gguf.PoolingType.MEAN and not settings.get("include_prompt", True):
        raise unsupported("it leaves its prompt out of the mean, and the engine takes the mean of every token")
    return _POOLING[mode]
