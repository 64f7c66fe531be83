"""llama-server's own routes, apart from its embeddings, which are in `api/embeddings.py`."""

from llamaserve.api.fields.body import ModelField, NamedModel
from llamaserve.api.http.errors import llamacpp_error
from llamaserve.api.http.route import Route
from llamaserve.api.llamacpp import completion, models, not_offered, tokens

ROUTES = (
    Route("POST", "/completion", completion.complete, completion.NativeCompletionBody, llamacpp_error),
    Route("POST", "/infill", completion.infill, completion.InfillBody, llamacpp_error),
    Route("POST", "/tokenize", tokens.tokenize, tokens.TokenizeBody, llamacpp_error),
    Route("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeBody, llamacpp_error),
    Route("GET", "/lora-adapters", models.lora_adapters, ModelField, llamacpp_error),
    Route("GET", "/props", models.props, ModelField, llamacpp_error),
    Route("GET", "/slots", models.slots, models.SlotsQuery, llamacpp_error),
    Route("POST", "/models/load", models.load, NamedModel, llamacpp_error),
    Route("POST", "/models/unload", models.unload, models.UnloadBody, llamacpp_error),
    Route("POST", "/models", models.download, NamedModel, llamacpp_error, manages=True),
    Route("DELETE", "/models", models.delete, models.DeleteQuery, llamacpp_error, manages=True, takes_query=True),
    *not_offered.ROUTES,
)
