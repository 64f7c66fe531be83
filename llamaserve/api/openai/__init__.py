"""OpenAI's chat, completions and models. Its embeddings are in `api/embeddings.py`."""

from llamaserve.api.fields.body import ModelField
from llamaserve.api.http.route import Route
from llamaserve.api.openai import chat, completions, models

ROUTES = (
    Route("POST", "/v1/chat/completions", chat.chat, chat.ChatBody),
    Route("POST", "/v1/chat/completions/input_tokens", chat.count_tokens, chat.ChatBody),
    Route("POST", "/apply-template", chat.apply_template, chat.TemplateBody),
    Route("POST", "/v1/completions", completions.complete, completions.CompletionBody),
    Route("POST", "/v1/fim/completions", completions.fill_in, completions.CompletionBody),
    Route("GET", "/v1/models", models.list_models),
    Route("GET", "/v1/models/{model:path}", models.get_model, ModelField),
    Route("GET", "/api/v0/models", models.list_lm_studio_models),
    Route("GET", "/api/v0/models/{model:path}", models.get_lm_studio_model, ModelField),
)
