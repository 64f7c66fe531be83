"""`chat` and `run`, which differ in what they do with piped input."""

import sys
from contextlib import closing
from typing import Annotated

import typer

from llamaserve.cli import options
from llamaserve.cli.standard_input import NOT_UNICODE, has_unread_input, input_lines
from llamaserve.cli.terminal import print_warning
from llamaserve.core.errors import InvalidRequest

RUN_HELP = "Chat as Ollama does: piped input and PROMPT make one message."
_PROMPT_HELP = "Answer this and exit. A PROMPT of - stands for standard input."
_FILE_HELP = "Attach a text, PDF, Word or Excel file, or a picture, to the first message. It may be repeated."
_ENCODING_HELP = "The encoding of files and piped input that are not Unicode, such as windows-1252."


def chat(
    invocation: typer.Context,
    model: options.OptionalModelArgument = None,
    prompt: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]", help=_PROMPT_HELP)] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    files: Annotated[list[str] | None, typer.Option("--file", metavar="PATH", help=_FILE_HELP)] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help=_ENCODING_HELP)] = None,
    catalog: options.CatalogOption = None,
    host: options.HostOption = None,
    port: options.PortOption = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print each reply's tokens and speeds.")] = False,
    context: options.ContextOption = None,
    gpu_layers: options.GpuLayersOption = None,
    keys: options.SetOption = None,
) -> None:
    """Chat in the terminal, on the running server or else on one of its own."""
    from llamaserve.cli.chat.connection import Connection
    from llamaserve.cli.chat.conversation import Conversation
    from llamaserve.cli.chat.files import check_encoding, file_part
    from llamaserve.cli.chat.loop import converse

    overrides = options.overrides_from(context, gpu_layers, keys)
    settings = options.settings_from(catalog=catalog, host=host, port=port, overrides=overrides)
    words = prompt or []
    _check_unicode("".join([system or "", *words]))
    check_encoding(encoding)
    attachments = [file_part(path, encoding) for path in files or []]
    message = _join_prompt(words, encoding)
    is_run = invocation.info_name == "run"
    has_unclaimed_pipe = "-" not in words and not sys.stdin.isatty()
    if is_run and has_unclaimed_pipe:
        piped = "".join(input_lines(encoding)).rstrip("\n")
        message = "\n\n".join(filter(None, (piped, message)))

    with closing(Connection(settings, model, own_catalog=bool(catalog))) as connection:
        connection.load()
        conversation = Conversation(connection, system, verbose, encoding)
        for attachment in attachments:
            conversation.attach(attachment)
        if not words and not (is_run and has_unclaimed_pipe):
            converse(conversation, settings.cache_dir / "chat-history")
        elif message.strip() or attachments or not is_run:  # `run` with an empty message only loads the model
            conversation.ask(message, typed=" ".join(words))
    if words and not is_run and has_unclaimed_pipe and has_unread_input():
        print_warning("The piped input was not read. To send it, add - to the prompt, or use `llamaserve run`.")


def _join_prompt(prompt: list[str], encoding: str | None) -> str:
    """Joins the prompt's words, with standard input in the place of each `-`."""
    piped = "".join(input_lines(encoding)) if "-" in prompt else ""
    return " ".join(piped if word == "-" else word for word in prompt)


def _check_unicode(text: str) -> None:
    """Refuses bytes that Python could not decode, as from `"$(cat old.txt)"`. It keeps those as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"The prompt {NOT_UNICODE}") from None
