"""Reads messages at a terminal: editing, pastes, history and completion."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.key_binding.bindings.completion import display_completions_like_readline
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import Output, create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import is_dumb_terminal

from llamaserve.cli.chat.syntax import has_open_quotes, split_command
from llamaserve.cli.standard_input import has_unread_input
from llamaserve.cli.terminal import print_note

_PASTE_GAP_SECONDS = 0.02  # chosen by hand: longer than a pause inside a paste, and too short for a typist

Choices = Callable[[list[str]], Iterable[str]]  # the words that may follow these


class PrivateHistory(FileHistory):
    """A history file that only its owner can read. Where it can't be read or written, history lasts for one chat."""

    is_kept = True

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        if self.is_kept:
            with suppress(OSError, UnicodeError):
                path = Path(os.fsdecode(self.filename))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
                super().store_string(string)


class _CommandCompleter(Completer):
    def __init__(self, choices: Choices) -> None:
        self._choices = choices

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        *before, begun = document.text_before_cursor.split(" ")
        for word in self._choices(list(filter(None, before))):
            if word.startswith(begun):
                yield Completion(word, -len(begun))


def typed_messages(history: PrivateHistory, choices: Choices) -> Iterator[str]:
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        history=history,
        completer=_CommandCompleter(choices),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=_key_bindings(),
        enable_open_in_editor=True,
        enable_suspend=True,
        output=_create_output(),
    )
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            print_note("Use /bye or Ctrl-D to leave.")
        except EOFError:
            return
        else:
            yield text


def _create_output() -> Output | None:
    if is_dumb_terminal():
        return None  # prompt_toolkit then draws nothing but the text
    output = create_output(always_prefer_tty=True)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # the terminal's answer would look like more of a paste
    return output


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("c-m")
    @keys.add("c-j")
    def _send_or_add_line(event: KeyPressEvent) -> None:
        buffer, waiting = event.current_buffer, event.key_processor.input_queue
        if event.key_sequence[0].key == Keys.ControlM and waiting and waiting[0].key == Keys.ControlJ:
            waiting.popleft()  # the two make one line ending
        if has_open_quotes(buffer.text) or (_is_in_paste(event) and not _is_command(buffer.text)):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "c-m")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-i")
    def _complete_or_indent(event: KeyPressEvent) -> None:
        if _is_command(event.current_buffer.text):
            display_completions_like_readline(event)
        else:
            event.current_buffer.insert_text("\t")

    return keys


def _is_command(text: str) -> bool:
    return "\n" not in text and split_command(text) is not None


def _is_in_paste(event: KeyPressEvent) -> bool:
    """Returns whether more input follows at once. Some terminals never mark a paste, and none does during a reply."""
    if any(press.data and press.key != Keys.ControlD for press in event.key_processor.input_queue):
        return True
    time.sleep(_PASTE_GAP_SECONDS)
    return has_unread_input()
