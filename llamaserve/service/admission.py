"""Checks a request against the limits, cleans its text, and finds its model."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.events import Notice
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import (
    ChatRequest,
    CompletionRequest,
    EmbedRequest,
    EncodeRequest,
    Generation,
    LoadHints,
    Message,
    RerankRequest,
    TextRequest,
    ToolCall,
)
from llamaserve.core.text import join_surrogates
from llamaserve.registry.catalog.names import Catalog
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.settings import Settings

Request = TypeVar("Request", bound=TextRequest | EncodeRequest)

# An escaped backslash, a whole surrogate pair, or (group 1) a lone surrogate, as JSON writes them.
_ESCAPE = re.compile(r"(?i)\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})")
_BILLING = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(
    rf"""
    (?: \A \s* {_BILLING} | ^ {_BILLING} (?= \ cc_version= ) )   # first, or below a proxy's own instructions
    (?: (?: \ * \w+ = [^;\s]* ;? )+ \ * | .* )             # only its fields, since a proxy may join blocks on one line
    [\r\n]*
    """,
    re.VERBOSE | re.MULTILINE,
)


def admit(request: Request, catalog: Catalog, settings: Settings) -> tuple[Request, ModelSpec]:
    """Returns the request as it will be served, and its model. It reads the whole request, so call it on a thread."""
    check_limits(request, settings)
    cleaned = without_surrogates(request)
    spec, notices = find_model(request.model, catalog, settings)
    if cleaned != request:
        notices = (Notice("invalid_unicode", "Half a character (a lone surrogate) was read as U+FFFD."), *notices)
    if isinstance(cleaned, ChatRequest):
        cleaned = dataclasses.replace(cleaned, messages=without_billing_line(cleaned.messages))
    return dataclasses.replace(cleaned, notices=(*notices, *spec.notices, *cleaned.notices)), spec


def find_model(name: str | None, catalog: Catalog, settings: Settings) -> tuple[ModelSpec, tuple[Notice, ...]]:
    """Returns the entry that serves `name`, with a warning if the default stands in for an unknown name."""
    name = without_surrogates(name)
    if settings.unknown_model == "default" and name and not catalog.get(name):
        spec = catalog.find(None)
        message = f"There is no model named {name!r:.100}, so '{spec.name}' answered (--unknown-model default)."
        return spec, (Notice("unknown_model", message),)
    return catalog.find(name), ()


def check_limits(request: object, settings: Settings) -> None:
    """Raises LimitExceeded if any part of the request is larger than its `max_*` setting allows."""

    def check(size: int, what: str, setting: str, param: str) -> None:
        limit = getattr(settings, setting)
        if size > limit:
            raise LimitExceeded(
                f"The request has {size} {what}, and the limit ({setting}) is {limit}. "
                f"Send fewer, or start the server with a higher LLAMASERVE_{setting.upper()}.",
                param,
            )

    if isinstance(request, Generation):
        prompts = len(request.prompts) if isinstance(request, CompletionRequest) else 1
        check(request.choices * prompts, "choices (`n` for each prompt)", "max_choices", "n")
        check(len(request.stop), "stop strings", "max_stop_strings", "stop")
        biased_texts = sum(isinstance(key, str) for key in request.logit_bias)
        check(biased_texts, "texts in logit_bias", "max_inputs", "logit_bias")
        check(_json_size(request.schema), "bytes of schema", "max_schema", "response_format")
        check(len(request.bad_words), "bad words", "max_stop_strings", "bad_words")
        check(_json_size(request.gbnf or request.regex), "bytes of grammar", "max_schema", "grammar")
    match request:
        case ChatRequest():
            check(len(request.messages), "messages", "max_messages", "messages")
            tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
            check(_json_size(tools), "bytes of tools", "max_schema", "tools")
        case EmbedRequest():
            check(len(request.inputs), "inputs", "max_inputs", "input")
        case RerankRequest():
            check(len(request.documents), "documents", "max_inputs", "documents")


def _json_size(value: object) -> int:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dict) if value else ""
    return len(text.encode(errors="replace"))


def without_surrogates(value: Any) -> Any:
    """Returns a copy of a request, or of a part of one, with U+FFFD for each lone surrogate.

    JSON can hold half a character, as when an app cuts a string in the middle of an emoji. UTF-8 can't.
    """
    match value:
        case str():
            return join_surrogates(value)
        case int() | float() | None:
            return value
        case tuple() | list():
            return type(value)(map(without_surrogates, value))
        case Mapping():
            return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
        case ToolCall():  # its arguments are JSON again, with escapes of their own
            arguments = _ESCAPE.sub(lambda found: r"\ufffd" if found[1] else found[0], value.arguments)
            return ToolCall(*without_surrogates((value.id, value.name, arguments)))
        case BaseModel():
            given = {name: getattr(value, name) for name in value.model_fields_set}
            return value.model_copy(update=without_surrogates(given))
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value))
            return type(value)(**{name: without_surrogates(getattr(value, name)) for name in names})
    return value


def without_billing_line(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Removes the billing header that Claude Code puts in its system prompt, and a message that held nothing else.

    The line changes from request to request, so it would defeat the prefix cache. Proxies carry it into every dialect.
    """
    kept = []
    for message in messages:
        if message.role not in ("system", "developer") or _BILLING not in message.content:
            kept.append(message)
            continue
        content = _BILLING_LINE.sub("", message.content, count=1)
        if content or len(messages) == 1:
            kept.append(dataclasses.replace(message, content=content))
    return tuple(kept)


def unmet_context(hints: LoadHints, spec: ModelSpec, model: RunningModel) -> tuple[Notice, ...]:
    """Returns a warning if the request asked for a longer context than the model was loaded with."""
    if not hints.context or hints.context <= model.context:
        return ()
    if spec.context != "auto":
        why = f"`context` at {spec.origins.get('context', 'the catalog')} sets it"
    elif model.context >= model.info.trained_context:
        why = "it was trained on no more. `context` and `rope` in the catalog can stretch it"
    else:
        why = "more does not fit in memory"
    message = f"`{hints.context_field}` was not applied: the model's context is {model.context} tokens, since {why}."
    return (Notice("ignored_field", message),)
