"""Errors as HTTP: the status, the headers, and a body in the shape that the dialect's clients read."""

import logging
import traceback
from collections.abc import Callable

from starlette.responses import Response

from llamaserve.api.encoding import Json, json_response
from llamaserve.core.errors import (
    BadModelFile,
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

ErrorShape = Callable[[LlamaserveError], Json]
log = logging.getLogger("llamaserve.api")


class Unauthorized(LlamaserveError):
    code = "invalid_api_key"


class Forbidden(LlamaserveError):
    code = "forbidden"


class UnknownRoute(LlamaserveError):
    code = "unknown_route"


class UnknownResponse(LlamaserveError):
    code = "response_not_found"


class WrongMethod(LlamaserveError):
    code = "method_not_allowed"


class NotOffered(InvalidRequest):
    code = "not_offered"


class BodyTooLarge(LimitExceeded):
    pass


class UnknownEncoding(InvalidRequest):
    pass


_STATUS: dict[type, int] = {
    InvalidRequest: 400,
    Unauthorized: 401,
    Forbidden: 403,
    UnknownModel: 404,
    UnknownRoute: 404,
    UnknownResponse: 404,
    WrongMethod: 405,
    BodyTooLarge: 413,
    UnknownEncoding: 415,
    QueueFull: 429,
    ModelUnavailable: 503,
    DownloadStopped: 503,
}
_HEADERS: dict[type, dict[str, str]] = {
    Unauthorized: {"www-authenticate": "Bearer"},
    QueueFull: {"retry-after": "1"},
    TooManyFiles: {"retry-after": "1", "connection": "close"},
    # The official clients retry every 5xx unless told that it won't help.
    BadModelFile: {"x-should-retry": "false"},
    DownloadStopped: {"x-should-retry": "false"},
    DoesNotFit: {"x-should-retry": "false"},
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def status_of(error: LlamaserveError) -> int:
    return next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 500)


def explained(error: Exception) -> LlamaserveError:
    """The error to show a client. A bug's traceback goes to the log, without its text, which may quote a request."""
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
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: LlamaserveError, shape: ErrorShape = openai_error) -> Response:
    return json_response(shape(error), status_of(error), _HEADERS.get(type(error)))
