"""Errors by meaning. Each message names the cause and the fix; a dialect chooses the status and the body."""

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


class WorkerDied(ModelUnavailable):
    code = "worker_died"


class EngineBroken(WorkerDied):
    """The engine can't run on this machine, whatever the model."""


class RanOutOfMemory(WorkerDied):
    """The one kind of death that a smaller plan can cure."""


class TimedOut(WorkerDied):
    """The engine is stuck, or too slow to be of use."""
