"""llama-server's own routes."""

from llamaserve.api.http.route import Route
from llamaserve.api.llamacpp import completion, props, tokens
from llamaserve.api.llamacpp.writer import llamacpp_error

ROUTES = (
    Route("POST", "/completion", completion.complete, completion.NativeCompletionBody, llamacpp_error),
    Route("POST", "/infill", completion.infill, completion.InfillBody, llamacpp_error),
    Route("POST", "/tokenize", tokens.tokenize, tokens.TokenizeBody, llamacpp_error),
    Route("POST", "/detokenize", tokens.detokenize, tokens.DetokenizeBody, llamacpp_error),
    Route("GET", "/lora-adapters", props.lora_adapters, props.PropsQuery, llamacpp_error),
    Route("GET", "/props", props.props, props.PropsQuery, llamacpp_error),
)
