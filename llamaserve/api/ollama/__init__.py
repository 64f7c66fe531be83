"""Ollama's API, apart from its embeddings, which are in `api/embeddings.py`."""

from llamaserve.api.fields.body import DeleteBody
from llamaserve.api.http.errors import ollama_error
from llamaserve.api.http.route import Route
from llamaserve.api.ollama import models, replies

ROUTES = (
    Route("POST", "/api/chat", replies.chat, replies.OllamaChatBody, ollama_error),
    Route("POST", "/api/generate", replies.generate, replies.GenerateBody, ollama_error),
    Route("POST", "/api/show", models.show, models.ShowBody, ollama_error),
    Route("POST", "/api/pull", models.pull, models.PullBody, ollama_error, manages=True),
    Route("DELETE", "/api/delete", models.delete, DeleteBody, ollama_error, manages=True),
    *models.NOT_OFFERED,
    Route("GET", "/api/tags", models.tags, errors=ollama_error),
    Route("GET", "/api/ps", models.ps, errors=ollama_error),
    Route("GET", "/api/version", models.version, errors=ollama_error),
)
