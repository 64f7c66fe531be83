"""For each route with a body, the ways in which a request can be large."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from llamaserve.settings import Settings
from tests.support.pdfs import pdf_of
from tests.support.projectors import base64_of, data_url, noise

LIMITS = Settings.model_construct()
CHAT = "/v1/chat/completions"
WIDE = "\N{GRINNING FACE}"  # one of these makes Python keep four bytes for each character of a text


@dataclass(frozen=True)
class Shape:
    path: str
    unit: str
    usual: int
    make: Callable[[int], dict]
    limit: int | None = None  # unless one of the limits on every body comes first
    model: str = "writer"
    method: str = "POST"

    def body(self, size: int) -> bytes:
        return json.dumps({"model": self.model} | self.make(size), separators=(",", ":")).encode()

    @property
    def largest(self) -> int:
        if self.limit:
            return self.limit
        limits = LIMITS.max_body, LIMITS.max_values, LIMITS.max_values, LIMITS.max_objects
        counts = zip(limits, _counts(self.body(3)), _counts(self.body(6)), strict=True)
        return min(3 + 3 * (limit - few) // (more - few) for limit, few, more in counts if more > few)


def _counts(body: bytes) -> tuple[int, ...]:
    return len(body), body.count(b'"') // 2, body.count(b","), body.count(b"[") + body.count(b"{")


def text(size: int) -> str:
    return WIDE + ("some words " * (size // 11 + 1))[:size]


def user(content: object) -> dict:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}


def turns(count: int) -> dict:
    return user("") | {"messages": [{"role": ("user", "assistant")[n % 2], "content": "Hi"} for n in range(count)]}


def tool(size: int) -> dict:
    return user("Hi") | {"tools": [{"type": "function", "function": {"name": "f", "description": "x" * size}}]}


def pictures(*urls: str) -> dict:
    return user([{"type": "image_url", "image_url": {"url": url}} for url in urls])


def blank(rows: int) -> str:
    return base64_of(Image.new("RGBA", (8192, rows), "#ff000080"), compress_level=1)


def pdf(size: int) -> dict:
    return {"data": base64.b64encode(pdf_of("Hi") + b" " * (3 * size)).decode()}


def _long_text(path: str, make: Callable[[str], dict], **more: str) -> Shape:
    return Shape(path, "characters", 2000, lambda size: make(text(size)), **more)


_CHATS = CHAT, f"{CHAT}/input_tokens", "/apply-template", "/v1/messages", "/v1/messages/count_tokens"
_ONE_TOKEN = {"stream": False, "options": {"num_predict": 1}}
_CUT = {"truncate": True}
_ROWS = LIMITS.max_picture_pixels // 8192

SHAPES = (
    *(_long_text(path, user) for path in _CHATS),
    Shape(CHAT, "messages", 40, turns, LIMITS.max_messages),
    Shape(CHAT, "parts", 40, lambda n: user([{"type": "text", "text": "a"}] * n)),
    Shape(CHAT, "bytes of tools", 2000, tool, LIMITS.max_schema - len('[["f","",{"type":"object","properties":{}}]]')),
    Shape(CHAT, "characters of a stop string", 10, lambda n: user("Hi") | {"stop": [text(n)]}),
    Shape(CHAT, "pictures", 1, lambda n: pictures(*map(data_url, map(noise, range(n)))), LIMITS.max_pictures, "seer"),
    Shape(CHAT, "rows of 8192 pixels", 256, lambda n: pictures(blank(n)), _ROWS, "seer"),
    _long_text("/v1/responses", lambda words: {"input": words, "max_output_tokens": 1}),
    _long_text("/v1/responses/input_tokens", lambda words: {"input": words}),
    _long_text("/v1/completions", lambda words: {"prompt": words, "max_tokens": 1}),
    Shape("/v1/completions", "token ids", 2000, lambda n: {"prompt": [100] * n, "max_tokens": 1}),
    _long_text("/v1/fim/completions", lambda words: {"prompt": words, "suffix": "", "max_tokens": 1}),
    _long_text("/api/chat", lambda words: {"messages": user(words)["messages"]} | _ONE_TOKEN),
    _long_text("/api/generate", lambda words: {"prompt": words} | _ONE_TOKEN),
    _long_text("/completion", lambda words: {"prompt": words, "n_predict": 1}),
    _long_text("/completions", lambda words: {"prompt": words, "n_predict": 1}),
    _long_text("/infill", lambda words: {"input_prefix": words, "input_suffix": "", "n_predict": 1}),
    # Each `a` is `97,` in the reply, or 22 bytes with its piece.
    Shape("/tokenize", "characters", 2000, lambda n: {"content": "a" * n}, LIMITS.max_reply // 3),
    Shape(
        "/tokenize", "with pieces", 2000, lambda n: {"content": "a" * n, "with_pieces": True}, LIMITS.max_reply // 22
    ),
    Shape("/detokenize", "token ids", 2000, lambda n: {"tokens": [100] * n}),
    _long_text("/v1/embeddings", lambda words: {"input": words} | _CUT, model="embedder"),
    Shape("/v1/embeddings", "texts", 32, lambda n: {"input": [text(50)] * n}, LIMITS.max_inputs, "embedder"),
    *(
        _long_text(path, lambda words: {"content": words} | _CUT, model="embedder")
        for path in ("/embedding", "/embeddings")
    ),
    _long_text("/api/embed", lambda words: {"input": words} | _CUT, model="embedder"),
    _long_text("/api/embeddings", lambda words: {"prompt": words} | _CUT, model="embedder"),
    _long_text("/v1/reranking", lambda words: {"query": "a", "documents": [words]} | _CUT, model="ranker"),
    _long_text("/v1/rerank", lambda words: {"query": "a", "documents": [words]} | _CUT, model="ranker"),
    Shape(
        "/v2/rerank", "texts", 32, lambda n: {"query": "a", "documents": [text(50)] * n}, LIMITS.max_inputs, "ranker"
    ),
    *(_long_text(path, lambda words: {"model": words}) for path in ("/api/show", "/api/pull")),
    *(_long_text(path, lambda words: {"model": words}) for path in ("/models", "/models/load", "/models/unload")),
    _long_text("/api/delete", lambda words: {"model": words}, method="DELETE"),
    *(_long_text(path, lambda words: {"from": words}) for path in ("/api/create", "/api/copy", "/api/push")),
    Shape("/page/render", "characters", 2000, lambda n: {"text": ("*a* `b`\n\n" * n)[:n]}, 500_000),
    Shape("/page/picture", "rows of 8192 pixels", 256, lambda n: {"data": blank(n)}, _ROWS),
    Shape("/page/document", "bytes / 3", 100_000, pdf),
)
