"""Chat in the terminal. The answer goes to standard output and all else to standard error, so it can be piped."""

import sys
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamaserve.cli.attachments import as_content, split_at_pictures
from llamaserve.cli.client import Client
from llamaserve.cli.options import CatalogOption, HostOption, OptionalModelArgument, PortOption, settings_from
from llamaserve.cli.terminal import aside, print_error, print_warning, progress_bar
from llamaserve.core.errors import LlamaserveError, UnknownModel
from llamaserve.core.text import one_line, printable
from llamaserve.core.threads import in_daemon_thread

if TYPE_CHECKING:
    from llamaserve.settings import Settings

_HELP = '/clear starts afresh, /bye leaves, """ opens and closes a message of several lines, and Ctrl-C ends a reply.'
_HELP += " To show a picture, write its path."
_QUOTES = '"""'


def chat(
    model: OptionalModelArgument = None,
    prompt: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]", help="Answer this and exit. A PROMPT of - stands for standard input."),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    catalog: CatalogOption = None,
    host: HostOption = None,
    port: PortOption = None,
) -> None:
    """Chat in the terminal, on the running server or else on one of its own."""
    with _connect(settings_from(catalog=catalog, host=host, port=port), model, own=bool(catalog)) as (client, name):
        _load(client, name)
        conversation = Conversation(client, name, system)
        try:
            if prompt:
                # Piped text is data, and a path in it is not the user's wish to send that file.
                text = " ".join(sys.stdin.read() if word == "-" else word for word in prompt)
                conversation.ask(text, typed=" ".join(prompt))
            else:
                _converse(conversation)
        except UnicodeDecodeError as error:
            raise LlamaserveError(f"The input is not {error.encoding} text. Save it in that encoding.") from None


@dataclass
class Conversation:
    client: Client
    model: str
    system: str | None
    history: list[dict[str, Any]] = field(default_factory=list)

    def ask(self, text: str, typed: str | None = None) -> None:
        """Prints the reply as it comes. What was printed joins the history, even if it is then interrupted."""
        question = {"role": "user", "content": self._content(text, text if typed is None else typed)}
        instructions = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.model, "messages": [*instructions, *self.history, question], "stream": True}
        answer: list[str] = []
        warnings: list[Any] = []
        try:
            for chunk in self.client.stream("/v1/chat/completions", body):
                warnings += chunk.get("warnings", [])
                for choice in chunk["choices"]:
                    _show(choice["delta"], answer)
        finally:
            print(flush=True)
            if answer:
                self.history += [question, {"role": "assistant", "content": "".join(answer)}]
        for warning in warnings:
            print_warning(warning["message"])

    def _content(self, text: str, typed: str) -> Any:
        if not (paths := [piece for piece in split_at_pictures(typed) if isinstance(piece, Path)]):
            return text
        if "image" not in self.client.model(self.model)["architecture"]["input_modalities"]:
            print_warning(f"{self.model} can't see pictures, so it gets only the name of {paths[0]}.")
            return text
        for path in paths:
            aside.print(one_line(f"Added the picture {path}"), style="dim")
        return as_content(split_at_pictures(text, only=paths))


def _show(delta: Any, answer: list[str]) -> None:
    if thought := delta.get("reasoning_content"):
        aside.print(printable(thought), style="dim", end="")
    if text := delta.get("content"):
        answer.append(text)
        print(printable(text), end="", flush=True)


@contextmanager
def _connect(settings: "Settings", model: str | None, own: bool) -> Iterator[tuple[Client, str]]:
    """A running server is used when it knows the model, unless the command names a catalog of its `own`."""
    client, name = Client.of(settings), None
    if not own and client.finds_server():
        with suppress(UnknownModel):
            name = client.model(model)["id"]
    if name:
        yield client, name
        return

    from llamaserve.cli.server import private_server
    from llamaserve.registry.catalog.source import resolve
    from llamaserve.registry.downloads.store import ModelStore

    name = resolve(model, settings.catalog, ModelStore(settings.cache_dir)).name
    with private_server(settings, model) as client:
        yield client, name


def _load(client: Client, name: str) -> None:
    loaded = in_daemon_thread(lambda: client.call("/api/generate", {"model": name, "stream": False}))
    with progress_bar(name) as report:
        while wait([loaded], timeout=0.25).not_done:
            card = client.model(name)
            if card["state"] in ("downloading", "converting", "loading"):
                report(card["state"], card["progress"] or 0)
    loaded.result()


def _converse(conversation: Conversation) -> None:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing and history)
        aside.print(one_line(f"Chatting with {conversation.model}. {_HELP}"), style="dim")
    for text in _messages():
        match text.strip():
            case "":
                pass
            case "/bye" | "/exit" | "/quit":
                return
            case "/clear":
                conversation.history.clear()
            case "/help" | "/?":
                aside.print(_HELP)
            case _:
                try:
                    conversation.ask(text)
                except KeyboardInterrupt:
                    pass
                except LlamaserveError as error:
                    if not sys.stdin.isatty():
                        raise
                    print_error(error.message)


def _messages() -> Iterator[str]:
    first, more = (">>> ", "... ") if sys.stdin.isatty() else ("", "")
    while True:
        try:
            text = input(first)
            if text.startswith(_QUOTES):
                text = text.removeprefix(_QUOTES)
                while not text.endswith(_QUOTES):
                    text += "\n" + input(more)
                text = text.removesuffix(_QUOTES).strip("\n")
        except KeyboardInterrupt:
            aside.print("\nUse /bye or Ctrl-D to leave.", style="dim")
        except EOFError:
            return
        else:
            yield text
