"""The settings' limits on what one request may hold."""

import json

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.requests import ChatRequest, CompletionRequest, EmbedRequest, Generation, RerankRequest
from llamaserve.settings import Settings


def check_limits(request: object, settings: Settings) -> None:
    def check(size: int, what: str, setting: str, param: str) -> None:
        if size > (limit := getattr(settings, setting)):
            raise LimitExceeded(
                f"The request has {size} {what}, and the limit ({setting}) is {limit}. "
                f"Send fewer, or start the server with a higher LLAMASERVE_{setting.upper()}.",
                param,
            )

    if isinstance(request, Generation):
        prompts = len(request.prompts) if isinstance(request, CompletionRequest) else 1
        check(request.choices * prompts, "choices (`n` for each prompt)", "max_choices", "n")
        check(len(request.stop), "stop strings", "max_stop_strings", "stop")
        check(
            sum(isinstance(key, str) for key in request.logit_bias), "texts in logit_bias", "max_inputs", "logit_bias"
        )
        check(_bytes(request.schema), "bytes of schema", "max_schema", "response_format")
        check(_bytes(request.gbnf), "bytes of grammar", "max_schema", "grammar")
    match request:
        case ChatRequest():
            check(len(request.messages), "messages", "max_messages", "messages")
            tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
            check(_bytes(tools), "bytes of tools", "max_schema", "tools")
        case EmbedRequest():
            check(len(request.inputs), "inputs", "max_inputs", "input")
        case RerankRequest():
            check(len(request.documents), "documents", "max_inputs", "documents")


def _bytes(value: object) -> int:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dict) if value else ""
    return len(text.encode(errors="replace"))
