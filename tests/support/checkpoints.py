"""Tiny random models laid out as Hub repos, each with a plain numpy forward pass to compare the engine with."""

import json
import math
import re
import string
from dataclasses import dataclass, field

import numpy as np

from llamaserve.registry.convert.writer import write_f16

WIDTH, INNER, HEADS, LAYERS = 64, 96, 4, 2
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


@dataclass
class Repo:
    weights: dict
    files: dict = field(default_factory=dict)  # by name: text, or a value to write as JSON

    @property
    def config(self):
        return self.files["config.json"]

    def write(self, folder, shards=1, dtype="BF16"):
        files = dict(self.files)
        names = ["model.safetensors"] if shards == 1 else [f"model-{n}-of-{shards}.safetensors" for n in range(shards)]
        homes = {tensor: names[index % shards] for index, tensor in enumerate(self.weights)}
        if shards > 1:
            files["model.safetensors.index.json"] = {"weight_map": homes}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        for name in names:
            tensors = {tensor: self.weights[tensor] for tensor, home in homes.items() if home == name}
            (folder / name).write_bytes(safetensors(tensors, dtype))
        return folder

    def convert(self, folder, **layout):
        """The F16 GGUF, made in this process."""
        write_f16(self.write(folder / "repo", **layout), folder / "model.gguf", lambda _: None)
        return folder / "model.gguf"


def llama_repo(width=WIDTH, **config):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, visible), *map(chr, range(256, 256 + 256 - len(visible)))]
    merges = [["Ġ", "a"], ["1", "2"]]
    vocab = {text: id for id, text in enumerate([*alphabet, *map("".join, merges)])}
    markers = {"<s>": True, "</s>": True, "<|turn|>": False, "<think>": False}
    added = [{"id": len(vocab) + n, "content": text, "special": markers[text]} for n, text in enumerate(markers)]
    config = _sizes("LlamaForCausalLM", 288, width) | {"num_key_value_heads": 2, "rms_norm_eps": 1e-5} | config
    head = config.get("head_dim", width // HEADS)
    shapes = {"model.embed_tokens.weight": (288, width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (288, width)
    for layer in range(config["num_hidden_layers"]):
        attention = {"q": (HEADS * head, width), "k": (2 * head, width), "v": (2 * head, width)}
        parts = {f"self_attn.{name}_proj": shape for name, shape in (attention | {"o": (width, HEADS * head)}).items()}
        if config.get("attention_bias"):
            shapes |= {f"model.layers.{layer}.{name}.bias": shape[:1] for name, shape in parts.items()}
        parts |= {"mlp.gate_proj": (INNER, width), "mlp.up_proj": (INNER, width), "mlp.down_proj": (width, INNER)}
        parts |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    files = {
        "config.json": config,
        "tokenizer.json": {"model": model, "added_tokens": added, "pre_tokenizer": BYTE_LEVEL},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages }}"},
    }
    return Repo(_random(shapes), files)


def smolvlm_repo():
    """The same Llama, with a vision encoder that reads a picture of 16 x 16 pixels as 4 tokens."""
    text, inner = llama_repo(), 32
    added = text.files["tokenizer.json"]["added_tokens"]
    markers = "<fake_token_around_image>", "<global-img>", "\n\n"
    added += [{"id": id, "content": marker, "special": True} for id, marker in enumerate(markers, added[-1]["id"] + 1)]
    parts = {"embeddings.patch_embedding": (inner, 3, 4, 4), "post_layernorm": (inner,)}
    block = {f"self_attn.{name}_proj": (inner, inner) for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (inner,), "layer_norm2": (inner,), "mlp.fc1": (INNER, inner), "mlp.fc2": (inner, INNER)}
    parts |= {f"encoder.layers.0.{name}": shape for name, shape in block.items()}
    shapes = {"model.vision_model.embeddings.position_embedding.weight": (16, inner)}
    shapes["model.connector.modality_projection.proj.weight"] = (WIDTH, 4 * inner)
    for name, shape in parts.items():
        shapes |= {f"model.vision_model.{name}.weight": shape, f"model.vision_model.{name}.bias": shape[:1]}
    vision = {"hidden_size": inner, "intermediate_size": INNER, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": text.config,
        "vision_config": vision | {"image_size": 16, "patch_size": 4},
    }
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"longest_edge": 16}}
    weights = {name.replace("model.", "model.text_model."): values for name, values in text.weights.items()}
    return Repo(weights | _random(shapes), text.files | {"config.json": config, "preprocessor_config.json": scaling})


def bert_repo(reranker=False, **config):
    markers = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = [*markers, *string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), "A", "[", "]"]
    architecture = "BertForSequenceClassification" if reranker else "BertModel"
    config = _sizes(architecture, len(pieces), WIDTH) | {"id2label": {"0": "LABEL_0"}} | config
    tables = {"word": len(pieces), "position": config["max_position_embeddings"], "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, WIDTH) for name, rows in tables.items()}
    parts = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    for layer in range(LAYERS):
        square = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
        block = dict.fromkeys(square, (WIDTH, WIDTH)) | {"intermediate.dense": (INNER, WIDTH)}
        block |= {"output.dense": (WIDTH, INNER), "attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
        parts |= {f"encoder.layer.{layer}.{name}": shape for name, shape in block.items()}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    if reranker:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        shapes |= {"classifier.weight": (1, WIDTH), "classifier.bias": (1,)}
    vocab = {text: id for id, text in enumerate(pieces)}
    tokenizer = {
        "model": {"vocab": vocab, "continuing_subword_prefix": "##", "unk_token": "[UNK]"},
        "added_tokens": [{"id": id, "content": text, "special": True} for id, text in enumerate(markers)],
        "normalizer": {"type": "BertNormalizer", "lowercase": True},
    }
    return Repo(_random(shapes), {"config.json": config, "tokenizer.json": tokenizer})


def roberta_repo(reranker=False):
    """XLM-RoBERTa with the weights of `bert_repo`, and a Unigram vocabulary."""
    bert, markers = bert_repo(reranker), ["<s>", "<pad>", "</s>", "<unk>"]
    weights = {name.replace("bert.pooler", "classifier"): values for name, values in bert.weights.items()}
    weights = {re.sub(r"^classifier(?=\.[wb])", "classifier.out_proj", name): weights[name] for name in weights}
    for name, values in weights.items():
        if "position" in name:
            weights[name] = np.concatenate([np.ones((2, WIDTH), np.float32), values])
        elif "token_type" in name:
            weights[name] = values[:1]
    architecture = bert.config["architectures"][0].replace("Bert", "XLMRoberta")
    config = bert.config | {"architectures": [architecture], "max_position_embeddings": 66, "type_vocab_size": 1}
    scores = dict.fromkeys(markers, 0) | dict.fromkeys("▁abcd語", -5) | {"▁ab": -4, "▁a": -1, "bc": -2, "c▁d": -50}
    opening, closing, text = {"SpecialToken": {"id": "<s>"}}, {"SpecialToken": {"id": "</s>"}}, {"Sequence": {}}
    splitters = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}]
    frame = {"single": [opening, text, closing], "pair": [opening, text, closing, closing, text, closing]}
    tokenizer = {
        "model": {"type": "Unigram", "unk_id": 3, "vocab": list(scores.items())},
        "added_tokens": [{"id": id, "content": text, "special": True} for id, text in enumerate(markers)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": {"type": "TemplateProcessing", **frame},
    }
    weights = {re.sub(r"^bert\.", "roberta.", name): values for name, values in weights.items()}
    return Repo(weights, {"config.json": config, "tokenizer.json": tokenizer})


def llama_states(repo, tokens, frequencies=None):
    """Each token's last hidden state, as Transformers computes it."""
    w, head = repo.weights, repo.config.get("head_dim", repo.config["hidden_size"] // HEADS)
    frequencies = 10_000 ** -(np.arange(0, head, 2) / head) if frequencies is None else frequencies
    angles = np.tile(np.outer(np.arange(len(tokens)), frequencies), 2)

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def rotate(x):
        return x * np.cos(angles) + np.concatenate([-x[..., head // 2 :], x[..., : head // 2]], -1) * np.sin(angles)

    x = w["model.embed_tokens.weight"][tokens]
    for index in range(repo.config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (_heads(_linear(w, f"{layer}.self_attn.{name}_proj", h), head) for name in "qkv")
        future = np.triu(np.full((len(tokens), len(tokens)), -np.inf), 1)
        if "no_rope_layers" not in repo.config or repo.config["no_rope_layers"][index]:
            q, k = rotate(q), rotate(k)
        mixed = _attend(q, k.repeat(2, 0), v.repeat(2, 0), future)
        x = x + _linear(w, f"{layer}.self_attn.o_proj", mixed)
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = _linear(w, f"{layer}.mlp.gate_proj", h), _linear(w, f"{layer}.mlp.up_proj", h)
        x = x + _linear(w, f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return norm(x, "model.norm")


def smolvlm_embeddings(repo, pixels):
    """What the text model gets for a picture, as Transformers computes it."""
    w = {name.removeprefix("model.vision_model."): weight for name, weight in repo.weights.items()}

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        return centred / centred.std(-1, keepdims=True) * w[f"{name}.weight"] + w[f"{name}.bias"]

    patches = ((pixels / 255 - 0.5) / 0.25).reshape(4, 4, 4, 4, 3).transpose(0, 2, 4, 1, 3).reshape(16, -1)
    x = patches @ w["embeddings.patch_embedding.weight"].reshape(32, -1).T + w["embeddings.patch_embedding.bias"]
    x, layer = x + w["embeddings.position_embedding.weight"], "encoder.layers.0"
    q, k, v = (_linear(w, f"{layer}.self_attn.{name}_proj", norm(x, f"{layer}.layer_norm1"))[None] for name in "qkv")
    x = x + _linear(w, f"{layer}.self_attn.out_proj", _attend(q, k, v, 0))
    x = x + _linear(w, f"{layer}.mlp.fc2", _gelu(_linear(w, f"{layer}.mlp.fc1", norm(x, f"{layer}.layer_norm2"))))
    squares = norm(x, "post_layernorm").reshape(2, 2, 2, 2, 32).transpose(0, 2, 1, 3, 4).reshape(4, -1)
    return _linear(w, "model.connector.modality_projection.proj", squares)


def bert_ids(repo, text):
    """For lowercase words, which this vocabulary spells letter by letter."""
    vocab = repo.files["tokenizer.json"]["model"]["vocab"]
    return [vocab[f"##{letter}" if n else letter] for word in text.split() for n, letter in enumerate(word)]


def bert_states(repo, tokens, types=0):
    w = {name.removeprefix("bert."): weight for name, weight in repo.weights.items()}

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        return centred / centred.std(-1, keepdims=True) * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    rows = {"word": tokens, "position": np.arange(len(tokens)), "token_type": types}
    x = norm(sum(w[f"embeddings.{name}_embeddings.weight"][index] for name, index in rows.items()), "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(LAYERS)):
        q, k, v = (_linear(w, f"{layer}.attention.self.{name}", x) for name in ("query", "key", "value"))
        mixed = _attend(*(_heads(part, WIDTH // HEADS) for part in (q, k, v)), 0)
        x = norm(x + _linear(w, f"{layer}.attention.output.dense", mixed), f"{layer}.attention.output")
        inner = _gelu(_linear(w, f"{layer}.intermediate.dense", x))
        x = norm(x + _linear(w, f"{layer}.output.dense", inner), f"{layer}.output")
    return x


def bert_score(repo, query, document):
    first, second = [2, *bert_ids(repo, query), 3], [*bert_ids(repo, document), 3]
    return bert_logit(repo, bert_states(repo, first + second, [0] * len(first) + [1] * len(second)))


def bert_logit(repo, states):
    return _linear(repo.weights, "classifier", np.tanh(_linear(repo.weights, "bert.pooler.dense", states[0]))).item()


def _linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def _heads(x, size):
    return x.reshape(len(x), -1, size).swapaxes(0, 1)


def _attend(q, k, v, mask):
    scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5 + mask)
    return (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(q.shape[1], -1)


def _sizes(architecture, vocabulary, width):
    return {
        "architectures": [architecture],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 64,
    }


def _random(shapes):
    """Multiples of 1/64 that every stored type holds exactly."""
    rng = np.random.default_rng(0)
    return {
        name: (rng.integers(-14, 15, shape) / 64 + name.lower().endswith("norm.weight")).astype(np.float32)
        for name, shape in shapes.items()
    }


def safetensors(tensors, dtype):
    header, data = {}, b""
    for name, values in tensors.items():
        stored = values.astype("<f2") if dtype == "F16" else values
        raw = ((values.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else stored).tobytes()
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data
