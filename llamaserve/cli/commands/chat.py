"""`chat` and `run`, which differ in what they do with piped input."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from llamaserve.cli.options import (
    CatalogOption,
    ContextOption,
    GpuLayersOption,
    HostOption,
    ModelArgument,
    OptionalModelArgument,
    PortOption,
    SetOption,
    overrides_from,
    settings_from,
)
from llamaserve.cli.standard_input import NOT_UNICODE, has_unread_input, input_lines
from llamaserve.cli.terminal import print_warning
from llamaserve.core.errors import InvalidRequest

if TYPE_CHECKING:
    from llamaserve.cli.chat.conversation import Conversation
    from llamaserve.settings import Settings

PromptArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PROMPT]", help="Answer this and exit. A PROMPT of - stands for standard input."),
]
SystemOption = Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")]
VerboseOption = Annotated[bool, typer.Option("--verbose", help="Print each reply's tokens and speeds.")]


def chat(
    model: OptionalModelArgument = None,
    prompt: PromptArgument = None,
    system: SystemOption = None,
    catalog: CatalogOption = None,
    host: HostOption = None,
    port: PortOption = None,
    verbose: VerboseOption = False,
    context: ContextOption = None,
    gpu_layers: GpuLayersOption = None,
    keys: SetOption = None,
) -> None:
    """Chat in the terminal, on the running server or else on one of its own."""
    settings = settings_from(catalog=catalog, host=host, port=port, overrides=overrides_from(context, gpu_layers, keys))
    message = _with_input(prompt) if prompt else None
    with _conversation(settings, model, bool(catalog), system, verbose) as conversation:
        if message is not None:
            conversation.ask(message, typed=" ".join(prompt or ()))
        else:
            _converse(conversation, settings)
    if prompt and "-" not in prompt and not sys.stdin.isatty() and has_unread_input():
        print_warning("The piped input was not read. To send it, add - to the prompt, or use `llamaserve run`.")


def run(
    model: ModelArgument,
    prompt: PromptArgument = None,
    system: SystemOption = None,
    catalog: CatalogOption = None,
    host: HostOption = None,
    port: PortOption = None,
    verbose: VerboseOption = False,
    context: ContextOption = None,
    gpu_layers: GpuLayersOption = None,
    keys: SetOption = None,
) -> None:
    """Chat as Ollama does: piped input and PROMPT make one message."""
    settings = settings_from(catalog=catalog, host=host, port=port, overrides=overrides_from(context, gpu_layers, keys))
    words = prompt or []
    message = _with_input(words)
    if "-" not in words and not sys.stdin.isatty():
        piped = "".join(input_lines()).rstrip("\n")
        message = "\n\n".join(filter(None, (piped, message)))
    with _conversation(settings, model, bool(catalog), system, verbose) as conversation:
        if not words and sys.stdin.isatty():
            _converse(conversation, settings)
        elif message.strip():  # with none, it only loads the model
            conversation.ask(message, typed=" ".join(words))


@contextmanager
def _conversation(
    settings: "Settings", model: str | None, own_catalog: bool, system: str | None, verbose: bool
) -> Iterator["Conversation"]:
    from llamaserve.cli.chat.connection import Connection
    from llamaserve.cli.chat.conversation import Conversation

    _check_argument(system or "")
    with closing(Connection(settings, model, own_catalog)) as connection:
        connection.load()
        yield Conversation(connection, system, verbose)


def _with_input(prompt: list[str]) -> str:
    """Joins the prompt's words, with standard input in the place of each `-`."""
    _check_argument("".join(prompt))
    piped = "".join(input_lines()) if "-" in prompt else ""
    return " ".join(piped if word == "-" else word for word in prompt)


def _check_argument(text: str) -> None:
    """Refuses bytes that Python could not decode, as from `"$(cat old.txt)"`. It keeps those as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"The prompt {NOT_UNICODE}") from None


def _converse(conversation: "Conversation", settings: "Settings") -> None:
    from llamaserve.cli.chat.loop import converse

    converse(conversation, settings.cache_dir / "chat-history")
