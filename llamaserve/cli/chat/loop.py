"""Takes messages and commands in turn, from a terminal or a pipe, until the user leaves."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamaserve.cli.chat.conversation import Conversation
from llamaserve.cli.chat.slash_commands import COMMANDS, SlashCommands
from llamaserve.cli.chat.syntax import has_open_quotes, split_command, strip_triple_quotes
from llamaserve.cli.standard_input import input_lines
from llamaserve.cli.terminal import print_error, print_note
from llamaserve.core.errors import ContextOverflow, LlamaserveError


def converse(conversation: Conversation, history_file: Path) -> None:
    commands = SlashCommands(conversation)
    is_typed = sys.stdin.isatty()
    for text in _read_typed(commands, history_file) if is_typed else _read_piped(conversation.encoding):
        command, argument = split_command(text) or ("", "")
        message = strip_triple_quotes(text)
        if command == "/bye" and not argument:
            return
        try:
            with suppress(KeyboardInterrupt):
                # A piped line may be data that only happens to start with a slash.
                if command and (is_typed or command in COMMANDS):
                    commands.run(command, argument)
                elif message.strip():
                    conversation.ask(message)
        except LlamaserveError as error:
            if not is_typed:
                raise
            hint = " /clear starts afresh, and /set context SIZE makes room for /retry."
            print_error(error.message + hint if error.code == ContextOverflow.code else error.message)


def _read_typed(commands: SlashCommands, history_file: Path) -> Iterator[str]:
    from llamaserve.cli.chat.line_editor import PrivateHistory, typed_messages

    history = PrivateHistory(history_file)
    commands.keep_history = lambda is_kept: setattr(history, "is_kept", is_kept)
    print_note(f"Chatting with {commands.conversation.connection.model}. /help lists the commands, and /bye leaves.")
    return typed_messages(history, commands.choices)


def _read_piped(encoding: str | None) -> Iterator[str]:
    """Yields each line of standard input as a message. Lines between triple quotes make one."""
    lines = (line.removesuffix("\n") for line in input_lines(encoding))
    for text in lines:
        while has_open_quotes(text) and (more := next(lines, None)) is not None:
            text += "\n" + more
        yield text
