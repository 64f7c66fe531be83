"""Errors by meaning. Each message names the cause and the fix; a dialect chooses the status and the body."""

import errno
from typing import Any


class LlamaserveError(Exception):
    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param  # the request field at fault

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors cross the worker's pipe, and subclasses have constructors of their own.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class InvalidRequest(LlamaserveError):
    code = "invalid_request"


class LimitExceeded(InvalidRequest):
    code = "limit_exceeded"


class ReplyTooLarge(LimitExceeded):
    def __init__(self, limit: int, fix: str) -> None:
        super().__init__(
            f"The reply would be larger than {limit} bytes, which is the limit (max_reply). "
            f"{fix}, or start the server with a higher LLAMASERVE_MAX_REPLY."
        )


class InputTooLong(InvalidRequest):
    code = "context_length_exceeded"


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(self, prompt_tokens: int, context: int) -> None:
        # Apps match these phrases, and the order of the numbers, to decide to compact their history.
        super().__init__(
            f"This model's maximum context length is {context} tokens. The request ({prompt_tokens} tokens) "
            f"exceeds the available context size ({context} tokens); prompt is too long."
        )
        self.prompt_tokens = prompt_tokens
        self.context = context


class UnknownModel(LlamaserveError):
    code = "model_not_found"


class QueueFull(LlamaserveError):
    code = "queue_full"


class CatalogError(LlamaserveError):
    code = "invalid_catalog"


class ModelUnavailable(LlamaserveError):
    """The model can't be fetched or loaded."""

    code = "model_unavailable"


class BadModelFile(ModelUnavailable):
    code = "bad_model_file"


class DoesNotFit(ModelUnavailable):
    code = "out_of_memory"


class ShuttingDown(ModelUnavailable):
    code = "shutting_down"

    def __init__(self) -> None:
        super().__init__("The server is shutting down. Send the request again when it is back.")


class FileChanging(ModelUnavailable):
    """Another program is writing one of the model's files."""

    code = "model_file_changed"


class DownloadStopped(LlamaserveError):
    code = "download_stopped"


class TooManyFiles(ModelUnavailable):
    code = "too_many_open_files"

    def __init__(self) -> None:
        super().__init__(
            "The server has reached the system's limit of open files, and each connection takes one. "
            "Send fewer requests at once, or raise the limit with `ulimit -n` before starting the server."
        )


class WorkerDied(ModelUnavailable):
    code = "worker_died"

    @property
    def has_known_cause(self) -> bool:
        """Whether it is one of the subclasses, which each name a cause."""
        return type(self) is not WorkerDied


class EngineBroken(WorkerDied):
    """The engine can't run on this machine, whatever the model."""


class IllegalInstruction(EngineBroken):
    """The engine was built for a newer processor."""


class RanOutOfMemory(WorkerDied):
    """The one kind of death that a smaller plan can cure."""


class TimedOut(WorkerDied):
    """The engine is stuck, or too slow to be of use."""


def is_out_of_files(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
