"""Turns an error into a status, headers and a body in the shape that a dialect's clients read, and logs it."""

import logging
import re
import traceback
from collections.abc import Callable, Iterable, Mapping

from starlette.responses import Response

from llamaserve.api.encoding import Json, json_response
from llamaserve.core.errors import (
    BadModelFile,
    ContextOverflow,
    DoesNotFit,
    DownloadStopped,
    InvalidRequest,
    LimitExceeded,
    LlamaserveError,
    ModelUnavailable,
    QueueFull,
    TooManyFiles,
    UnknownModel,
    is_out_of_files,
)
from llamaserve.core.text import one_line

ErrorShape = Callable[[LlamaserveError], Json]
log = logging.getLogger("llamaserve.api")


class HttpError(LlamaserveError):
    """An error that only HTTP has, so it names its own status and headers."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


class Forbidden(LlamaserveError):
    code = "forbidden"


class NotOffered(InvalidRequest):
    code = "not_offered"


class BodyTooLarge(LimitExceeded):
    pass


_STATUS: dict[type, int] = {
    InvalidRequest: 400,
    Forbidden: 403,
    UnknownModel: 404,
    BodyTooLarge: 413,
    QueueFull: 429,
    ModelUnavailable: 503,
    DownloadStopped: 503,
}
_HEADERS: dict[type, dict[str, str]] = {
    QueueFull: {"retry-after": "1"},
    TooManyFiles: {"retry-after": "1", "connection": "close"},
    # The official clients retry every 5xx unless told that it won't help.
    BadModelFile: {"x-should-retry": "false"},
    DownloadStopped: {"x-should-retry": "false"},
    DoesNotFit: {"x-should-retry": "false"},
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}
_QUOTED = re.compile(r"(?s)(?<!\w)['\"].*")  # to the end, since a long value is cut before its closing quote


def http_status(error: LlamaserveError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 500)


def client_error(error: Exception) -> LlamaserveError:
    """Returns the error to show a client. A bug's traceback is logged without its text, which may quote a request."""
    if isinstance(error, LlamaserveError):
        return error
    if is_out_of_files(error):
        return TooManyFiles()
    cause = type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        cause += f" ({error.strerror})"
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("A request failed unexpectedly, with %s:\n%s", cause, frames)
    return LlamaserveError("The server failed unexpectedly. Its log has the details.")


def openai_error(error: LlamaserveError) -> Json:
    status = http_status(error)
    kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def llamacpp_error(error: LlamaserveError) -> Json:
    details = openai_error(error)["error"] | {"code": http_status(error)}
    if isinstance(error, ContextOverflow):
        details |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return {"error": details}


def ollama_error(error: LlamaserveError) -> Json:
    return {"error": error.message, "code": error.code}


def anthropic_error(error: LlamaserveError) -> Json:
    status, message = http_status(error), error.message
    if isinstance(error, ContextOverflow):  # Anthropic's clients match this wording and read its numbers
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context} maximum"
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": error.code}}


def error_response(error: LlamaserveError, shape: ErrorShape = openai_error) -> Response:
    headers = error.headers if isinstance(error, HttpError) else _HEADERS.get(type(error))
    return json_response(shape(error), http_status(error), headers)


def log_refusal(method: str, route_path: str, error: LlamaserveError) -> None:
    """Logs a refused request's route and cause, since most apps hide an error's text.

    Nothing of the request's data is logged. A message about a bad field may quote it, so it ends at the first quote.
    """
    cause = _QUOTED.sub("...", error.message) if type(error) is InvalidRequest else error.message
    log.warning("%s", one_line(f"Refused {method} {route_path}: {cause}"))


def masked_path(path: str, route_paths: Iterable[str]) -> str:
    """Returns the path with `*` for each segment that no route has, which may be an id or a key."""
    known = {segment for route_path in route_paths for segment in route_path.split("/")}
    return "/".join(segment if segment in known else "*" for segment in path[:200].split("/"))
