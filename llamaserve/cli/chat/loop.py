"""Takes messages and commands in turn, from a terminal or a pipe, until the user leaves."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamaserve.cli.chat.conversation import Conversation
from llamaserve.cli.chat.slash_commands import LEAVE, SlashCommands
from llamaserve.cli.chat.syntax import is_open, split_command, unquoted
from llamaserve.cli.standard_input import input_lines
from llamaserve.cli.terminal import print_error, print_note
from llamaserve.core.errors import ContextOverflow, LlamaserveError


def converse(conversation: Conversation, history_file: Path) -> None:
    commands, is_typed = SlashCommands(conversation), sys.stdin.isatty()
    for text in _typed(commands, history_file) if is_typed else _piped():
        command = split_command(text)
        if command and command[0] in LEAVE and not command[1]:
            return
        try:
            with suppress(KeyboardInterrupt):
                # A piped line may be data that only happens to start with a slash.
                if command and (is_typed or commands.knows(command[0])):
                    commands.run("/bye" if command[0] in LEAVE else command[0], command[1])
                elif (message := unquoted(text)).strip():
                    conversation.ask(message)
        except LlamaserveError as error:
            if not is_typed:
                raise
            way_on = " /clear starts afresh, and /set context SIZE makes room for /retry."
            print_error(error.message + way_on * (error.code == ContextOverflow.code))


def _typed(commands: SlashCommands, history_file: Path) -> Iterator[str]:
    from llamaserve.cli.chat.line_editor import PrivateHistory, typed_messages

    history = PrivateHistory(history_file)
    commands.keep_history = lambda is_kept: setattr(history, "is_kept", is_kept)
    print_note(f"Chatting with {commands.conversation.connection.model}. /help lists the commands, and /bye leaves.")
    return typed_messages(history, commands.choices)


def _piped() -> Iterator[str]:
    lines = (line.removesuffix("\n") for line in input_lines())
    for text in lines:
        while is_open(text) and (more := next(lines, None)) is not None:
            text += "\n" + more
        yield text
