"""Ollama's API."""

from llamaserve.api.http.errors import ollama_error
from llamaserve.api.http.route import Route
from llamaserve.api.ollama import embed, management, models, replies

ROUTES = (
    Route("POST", "/api/chat", replies.chat, replies.OllamaChatBody, ollama_error),
    Route("POST", "/api/generate", replies.generate, replies.GenerateBody, ollama_error),
    Route("POST", "/api/embed", embed.embed, embed.EmbedBody, ollama_error),
    Route("POST", "/api/embeddings", embed.embed_one, embed.EmbedBody, ollama_error),
    Route("POST", "/api/show", models.show, models.ShowBody, ollama_error),
    Route("POST", "/api/pull", management.pull, management.PullBody, ollama_error, manages=True),
    Route("DELETE", "/api/delete", management.delete, management.DeleteBody, ollama_error, manages=True),
    *management.NOT_OFFERED,
    Route("GET", "/api/tags", models.tags, errors=ollama_error),
    Route("GET", "/api/ps", models.ps, errors=ollama_error),
    Route("GET", "/api/version", models.version, errors=ollama_error),
)
