"""The commands that start with a slash."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from llamaserve.cli.chat import saved
from llamaserve.cli.chat.conversation import Conversation
from llamaserve.cli.chat.files import check_encoding, file_part
from llamaserve.cli.chat.syntax import QUOTES, strip_triple_quotes
from llamaserve.cli.terminal import error_console, print_note, print_warning
from llamaserve.core.errors import InvalidRequest, LlamaserveError, UnknownModel
from llamaserve.core.files import FileVersion, file_version
from llamaserve.core.model.overrides import Override
from llamaserve.core.sampling import Sampling
from llamaserve.core.text import one_line, printable
from llamaserve.registry.catalog.names import did_you_mean
from llamaserve.registry.catalog.overrides import read_overrides

_KEYS_HELP = f"""
Enter sends, and Alt-Enter starts a new line; so does Enter between {QUOTES} and {QUOTES}. A paste is one message.
Up and Ctrl-R find earlier messages, Tab completes a command, and Ctrl-C ends a reply.
To show a picture, write its path. To attach a document, use /file PATH."""
_SET_HELP = """\
/set system TEXT       The system prompt
/set NAME VALUE        temperature, top_p, max_tokens, stop, seed or another sampling key. `default` unsets it.
/set context SIZE      Load the model again with this context; gpu_layers likewise
/set think [EFFORT]    Think before answering; /set nothink does not
/set format json       Answer in JSON; /set noformat does not
/set verbose           Print speeds; /set quiet does not
/set nohistory         Keep what is typed from now on out of the history file; /set history keeps it again"""
# What `/set NAME VALUE` may name: a field of each request, or a catalog key.
_REQUEST_FIELDS = (*Sampling.model_fields, "max_tokens", "stop", "seed", "think", "response_format")
_LOAD_KEYS = "context", "gpu_layers"  # changing one loads the model again
_OLLAMA_NAMES: Mapping[str, str] = {"num_ctx": "context", "num_gpu": "gpu_layers", "num_predict": "max_tokens"}
_SWITCHES = {"think", "verbose", "history"}
_SWITCH_WORDS: Mapping[str, bool] = {"on": True, "true": True, "off": False, "false": False}
_EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"
# Ollama's words, each of which stands for a name and a value.
_SHORTHANDS: Mapping[str, tuple[str, str]] = {
    "think": ("think", "on"),
    "nothink": ("think", "off"),
    "noformat": ("format", "default"),
    "verbose": ("verbose", "on"),
    "quiet": ("verbose", "off"),
    "history": ("history", "on"),
    "nohistory": ("history", "off"),
}
_SETTABLE = ("system", "format", *_LOAD_KEYS, *_SHORTHANDS, *(set(_REQUEST_FIELDS) - {"response_format"}))
_SHOWABLE = "info", "system", "parameters", "template", "messages"


class _Command(NamedTuple):
    run: Callable[["SlashCommands", str], None]
    argument: str
    help: str


@dataclass
class SlashCommands:
    conversation: Conversation
    keep_history: Callable[[bool], None] = lambda _: None
    _own_files: dict[Path, FileVersion | None] = field(default_factory=dict)  # as this chat last saved or loaded them

    def run(self, name: str, argument: str) -> None:
        command = COMMANDS.get(name)
        if not command:
            raise InvalidRequest(
                f"There is no command {name[:40]}.{did_you_mean(name, COMMANDS)} /help lists them. "
                f"To send this as a message, put {QUOTES} before and after it."
            )
        if argument and not command.argument:
            raise InvalidRequest(f"{name} takes nothing after it. To send this as a message, put it in {QUOTES}.")
        command.run(self, argument)

    def choices(self, words: list[str]) -> Iterable[str]:
        """Returns the words that Tab may complete after these."""
        match words:
            case []:
                return COMMANDS
            case ["/set"] | ["/set", "parameter"]:
                return sorted(set(_SETTABLE))
            case ["/show"]:
                return _SHOWABLE
            case ["/load" | "/save"]:
                return saved.saved_names()
            case ["/model"]:
                with suppress(LlamaserveError):
                    return self._chat_models()
        return ()

    def _help(self, topic: str) -> None:
        rows = [f"{f'{name} {command.argument}':<22} {command.help}" for name, command in COMMANDS.items()]
        error_console.print(_SET_HELP if topic.lstrip("/") == "set" else "\n".join([*rows, _KEYS_HELP]))

    def _clear(self, _: str) -> None:
        self.conversation.set_messages([])
        self.conversation.attachments.clear()
        self._own_files.clear()
        print_note("Cleared the conversation.")

    def _attach(self, argument: str) -> None:
        option = re.search(r"(?:^|\s)--encoding[\s=]+(\S+)", argument)
        path = _strip_quotes(argument.replace(option[0], "").strip() if option else argument)
        if not path:
            raise InvalidRequest("/file needs a path, as in /file report.pdf.")
        encoding = option[1] if option else self.conversation.encoding
        check_encoding(encoding)
        self.conversation.attach(file_part(path, encoding))

    def _retry(self, _: str) -> None:
        self.conversation.retry()

    def _switch_model(self, name: str) -> None:
        connection = self.conversation.connection
        if name:
            connection.switch(_strip_quotes(name))
            print_note(f"Chatting with {connection.model}.")
        else:
            _print_lines(f"{'*' if each == connection.model else ' '} {each}" for each in self._chat_models())

    def _chat_models(self) -> list[str]:
        models = self.conversation.connection.client.call("/v1/models")["data"]
        return [model["id"] for model in models if model.get("kind", "chat") == "chat"]

    def _set(self, argument: str) -> None:
        found = re.fullmatch(r"(?:parameter\s+)?([^\s=:]+)\s*[=:]?\s*(.*)", argument, re.DOTALL)
        if not found:
            return error_console.print(_SET_HELP)
        name, text = found[1].lower().removeprefix("sampling."), found[2]
        if text:
            name = _OLLAMA_NAMES.get(name, name)
        elif name in _SHORTHANDS:
            name, text = _SHORTHANDS[name]
        if name not in _SETTABLE or name in _SHORTHANDS.keys() - _SWITCHES:
            raise InvalidRequest(f"/set knows no {name[:40]!r}.{did_you_mean(name, _SETTABLE)} /help set lists them.")
        if not text:
            raise InvalidRequest(f"/set {name} needs a value. `/set {name} default` unsets it.")
        self._apply_setting(name, text)
        if text == "default":
            return print_note(f"Unset {name}.")
        return print_note(f"Turned {name} {text}." if name in _SWITCHES and text in ("on", "off") else f"Set {name}.")

    def _apply_setting(self, name: str, text: str) -> None:
        conversation = self.conversation
        is_unset = text == "default"
        name = "response_format" if name == "format" else name
        match name:
            case "system":
                conversation.system = None if is_unset else _strip_quotes(strip_triple_quotes(text))
            case "verbose":
                conversation.verbose = _parse_switch(name, text)
            case "history":
                self.keep_history(_parse_switch(name, text))
            case _ if name in _LOAD_KEYS:
                overrides = [each for each in conversation.connection.overrides if each.key != name]
                if not is_unset:
                    overrides.append(Override(name, text, "/set"))
                conversation.connection.switch(overrides=overrides)
            case _ if is_unset:
                conversation.parameters.pop(name, None)
            case _:
                conversation.parameters[name] = _parse_request_field(name, text)

    def _show(self, topic: str) -> None:
        conversation, connection = self.conversation, self.conversation.connection
        about = connection.client.call("/api/show", {"model": connection.model})
        system = conversation.system or about.get("system") or "There is no system prompt."
        parameters = [f"{key} {json.dumps(each, ensure_ascii=False)}" for key, each in conversation.parameters.items()]
        parameters += [f"{key} {text} ({source})" for key, text, source in connection.overrides]
        match topic.lower():
            case "" | "info":
                facts = (about["details"][key] for key in ("family", "parameter_size", "quantization_level"))
                context = connection.client.model(connection.model).get("context_length")
                summary = f"{connection.model}: {', '.join(facts)}, a context of {context} tokens"
                _print_lines([summary, f"Abilities: {', '.join(about['capabilities'])}"])
                _print_lines([f"Messages: {len(conversation.messages)}", f"System: {system}", *parameters])
            case "system":
                error_console.print(printable(system))
            case "parameters":
                _print_lines([*parameters, "`llamaserve show` lists the model's own, which apply to the rest."])
            case "template":
                error_console.print(printable(about["template"]))
            case "messages":
                self._print_messages()
            case _:
                raise InvalidRequest(f"/show takes one of {', '.join(_SHOWABLE)}.")

    def _print_messages(self, last: int = 0) -> None:
        for message in self.conversation.messages[-last:]:
            parts = [{"text": message["content"]}] if isinstance(message["content"], str) else message["content"]
            text = " ".join(map(_describe_part, parts))
            error_console.print(printable(f">>> {text}" if message["role"] == "user" else text))

    def _save(self, name: str) -> None:
        if not name:
            raise InvalidRequest("/save needs a name or a path, as in /save trip.")
        conversation = self.conversation
        path = saved.resolve_name(_strip_quotes(name))
        content = {name: getattr(conversation, name) for name in ("system", "parameters", "messages")}
        to_save = saved.SavedConversation(model=conversation.connection.model, **content)
        self._own_files[path] = saved.save(to_save, path, self._own_files.get(path))
        print_note(f"Saved {len(conversation.messages)} messages to {path}")

    def _load(self, name: str) -> None:
        if not name:
            return _print_lines(saved.saved_names() or ["Nothing is saved yet. /save NAME saves this conversation."])
        conversation = self.conversation
        name = _strip_quotes(name)
        path = saved.resolve_name(name)
        is_saved = os.path.lexists(path)  # unlike Path's, it raises nothing for a name that is too long
        if name.lower().endswith(".gguf") or (not is_saved and self._is_served(name)):
            return self._switch_model(name)  # as in Ollama
        if not is_saved:
            nearest = did_you_mean(name, saved.saved_names())
            raise InvalidRequest(f"Nothing is saved at {path}.{nearest} /load alone lists the saved conversations.")
        version, stored = file_version(path), saved.load(path)
        self._switch_to_saved(stored.model)
        conversation.system = stored.system
        conversation.parameters = {key: value for key, value in stored.parameters.items() if key in _REQUEST_FIELDS}
        conversation.set_messages([message.model_dump() for message in stored.messages])
        self._own_files = {path: version}
        self._print_messages(last=2)
        return print_note(f"Loaded {len(stored.messages)} messages. Chatting with {conversation.connection.model}.")

    def _switch_to_saved(self, model: str) -> None:
        connection = self.conversation.connection
        if not self._is_served(model):  # a file should not be able to name a repo to download
            print_warning(f"This was saved with {one_line(model)}, which is not in the catalog. /model picks another.")
        elif model != connection.model:
            try:
                connection.switch(model)
            except LlamaserveError as error:
                print_warning(f"This was saved with {model}, which did not load: {error.message}")

    def _is_served(self, model: str) -> bool:
        with suppress(UnknownModel):
            return bool(self.conversation.connection.client.model(model))
        return False


COMMANDS: Mapping[str, _Command] = {
    "/help": _Command(SlashCommands._help, "[set]", "List the commands, or what /set takes"),
    "/set": _Command(SlashCommands._set, "NAME VALUE", "Change the system prompt, sampling, thinking or context"),
    "/show": _Command(SlashCommands._show, "[TOPIC]", f"Print one of {', '.join(_SHOWABLE)}"),
    "/model": _Command(SlashCommands._switch_model, "[MODEL]", "Go on with another model, or list them"),
    "/file": _Command(SlashCommands._attach, "PATH", "Attach a document or a picture to the next message"),
    "/retry": _Command(SlashCommands._retry, "", "Answer the last message again"),
    "/save": _Command(SlashCommands._save, "NAME", "Save the conversation and its settings"),
    "/load": _Command(SlashCommands._load, "[NAME]", "Go on with a saved conversation, or list them"),
    "/clear": _Command(SlashCommands._clear, "", "Forget the messages, and keep the settings"),
    "/bye": _Command(lambda _commands, _argument: None, "", "Leave; so does Ctrl-D"),
}


def _describe_part(part: dict[str, Any]) -> str:
    match part:
        case {"file": {"filename": name}}:
            return f"[{name}]"
    return str(part.get("text", "[picture]"))


def _parse_request_field(name: str, text: str) -> Any:
    """Parses the value of one of _REQUEST_FIELDS. Those that the catalog has too are read as they are there."""
    match name, text.lower():
        case "think", word if word in _SWITCH_WORDS:
            return _SWITCH_WORDS[word]
        case "think", word if word in _EFFORTS:
            return word
        case "think", _:
            raise InvalidRequest(f"/set think takes on, off or an effort: {', '.join(_EFFORTS)}.")
        case "response_format", "json":
            return {"type": "json_object"}
        case "response_format", _:
            raise InvalidRequest("/set format takes json. Go back to plain text with /set noformat.")
        case "seed", word if word.removeprefix("-").isdecimal() and len(word) < 19:
            return int(word)
        case "seed", _:
            raise InvalidRequest("/set seed takes a whole number of up to 18 digits.")
    (setting,) = read_overrides([Override(name, text, "/set")], Path.cwd()).values()
    return -1 if setting.value is None else setting.value  # `max_tokens: none`


def _parse_switch(name: str, text: str) -> bool:
    if text.lower() not in _SWITCH_WORDS:
        raise InvalidRequest(f"/set {name} takes on or off.")
    return _SWITCH_WORDS[text.lower()]


def _strip_quotes(text: str) -> str:
    found = re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", text, re.DOTALL)
    return found[2] if found else text


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        error_console.print(one_line(line))
