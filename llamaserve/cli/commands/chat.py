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
from llamaserve.cli.standard_input import has_unread_input
from llamaserve.cli.terminal import print_warning
from llamaserve.core.errors import LlamaserveError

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
    with _conversation(settings, model, bool(catalog), system, verbose) as conversation:
        if prompt:
            _answer(conversation, prompt)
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
    with _conversation(settings, model, bool(catalog), system, verbose) as conversation:
        if prompt and "-" in prompt:
            _answer(conversation, prompt)
        elif not prompt and sys.stdin.isatty():
            _converse(conversation, settings)
        else:
            piped, typed = "" if sys.stdin.isatty() else sys.stdin.read().rstrip("\n"), " ".join(prompt or ())
            if (text := "\n\n".join(filter(None, (piped, typed)))).strip():  # with none, it only loads the model
                conversation.ask(text, typed)


@contextmanager
def _conversation(
    settings: "Settings", model: str | None, own_catalog: bool, system: str | None, verbose: bool
) -> Iterator["Conversation"]:
    from llamaserve.cli.chat.connection import Connection
    from llamaserve.cli.chat.conversation import Conversation

    with closing(Connection(settings, model, own_catalog)) as connection:
        connection.load()
        try:
            yield Conversation(connection, system, verbose)
        except UnicodeDecodeError as error:
            raise LlamaserveError(f"The input is not {error.encoding} text. Save it in that encoding.") from None


def _answer(conversation: "Conversation", prompt: list[str]) -> None:
    # Piped text is data, and a path in it is not the user's wish to send that file.
    conversation.ask(" ".join(sys.stdin.read() if word == "-" else word for word in prompt), typed=" ".join(prompt))


def _converse(conversation: "Conversation", settings: "Settings") -> None:
    from llamaserve.cli.chat.loop import converse

    converse(conversation, settings.cache_dir / "chat-history")
