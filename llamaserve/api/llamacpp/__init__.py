"""llama-server's own routes."""

from llamaserve.api.http.errors import llamacpp_error
from llamaserve.api.http.route import Route
from llamaserve.api.llamacpp import completion, embeddings, models, not_offered, tokens

ROUTES = (
    Route("POST", "/completion", completion.complete, completion.NativeCompletionBody, llamacpp_error),
    Route("POST", "/embedding", embeddings.embed, embeddings.NativeEmbeddingsBody, llamacpp_error),
    Route("POST", "/infill", completion.infill, completion.InfillBody, llamacpp_error),
    Route("POST", "/tokenize", tokens.tokenize, tokens.TokenizeBody, llamacpp_error),
    Route("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeBody, llamacpp_error),
    Route("GET", "/lora-adapters", models.lora_adapters, models.PropsQuery, llamacpp_error),
    Route("GET", "/props", models.props, models.PropsQuery, llamacpp_error),
    Route("GET", "/slots", models.slots, models.SlotsQuery, llamacpp_error),
    Route("POST", "/models/load", models.load, models.ModelName, llamacpp_error),
    Route("POST", "/models/unload", models.unload, models.UnloadBody, llamacpp_error),
    Route("POST", "/models", models.download, models.ModelName, llamacpp_error, manages=True),
    Route("DELETE", "/models", models.delete, models.DeleteQuery, llamacpp_error, manages=True, takes_query=True),
    *not_offered.ROUTES,
)
