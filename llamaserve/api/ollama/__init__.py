"""Ollama's API."""

from llamaserve.api.http.route import Route
from llamaserve.api.ollama import embed, management, models, replies
from llamaserve.api.ollama.writer import ollama_error

ROUTES = (
    Route("POST", "/api/chat", replies.chat, replies.OllamaChatBody, ollama_error),
    Route("POST", "/api/generate", replies.generate, replies.GenerateBody, ollama_error),
    Route("POST", "/api/embed", embed.embed, embed.EmbedBody, ollama_error),
    Route("POST", "/api/embeddings", embed.embed_one, embed.EmbedBody, ollama_error),
    Route("POST", "/api/show", models.show, models.ShowBody, ollama_error),
    Route("POST", "/api/pull", management.pull, management.PullBody, ollama_error, manages=True),
    Route("DELETE", "/api/delete", management.delete, management.DeleteBody, ollama_error, manages=True),
    Route("POST", "/api/create", management.create, errors=ollama_error),
    Route("POST", "/api/blobs/{digest}", management.create, errors=ollama_error),
    Route("POST", "/api/copy", management.copy, errors=ollama_error),
    Route("POST", "/api/push", management.push, errors=ollama_error),
    Route("GET", "/api/tags", models.tags, errors=ollama_error),
    Route("GET", "/api/ps", models.ps, errors=ollama_error),
    Route("GET", "/api/version", models.version, errors=ollama_error),
)
