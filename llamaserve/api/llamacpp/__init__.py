"""llama-server's own routes."""

from llamaserve.api.http.route import Route
from llamaserve.api.llamacpp import completion, embeddings, not_offered, props, router, tokens
from llamaserve.api.llamacpp.writer import llamacpp_error

ROUTES = (
    Route("POST", "/completion", completion.complete, completion.NativeCompletionBody, llamacpp_error),
    Route("POST", "/embedding", embeddings.embed, embeddings.NativeEmbeddingsBody, llamacpp_error),
    Route("POST", "/infill", completion.infill, completion.InfillBody, llamacpp_error),
    Route("POST", "/tokenize", tokens.tokenize, tokens.TokenizeBody, llamacpp_error),
    Route("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeBody, llamacpp_error),
    Route("GET", "/lora-adapters", props.lora_adapters, props.PropsQuery, llamacpp_error),
    Route("GET", "/props", props.props, props.PropsQuery, llamacpp_error),
    Route("GET", "/slots", props.slots, props.SlotsQuery, llamacpp_error),
    Route("POST", "/models/load", router.load, router.ModelName, llamacpp_error),
    Route("POST", "/models/unload", router.unload, router.UnloadBody, llamacpp_error),
    Route("POST", "/models", router.download, router.ModelName, llamacpp_error, manages=True),
    Route("DELETE", "/models", router.delete, router.DeleteQuery, llamacpp_error, manages=True, takes_query=True),
    *not_offered.ROUTES,
)
