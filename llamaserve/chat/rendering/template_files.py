"""Reads the file that a catalog entry's `template` names: Jinja, or one of the JSON files that repos keep it in."""

import json
import re
from pathlib import Path

_MOST_CHARACTERS = 2**25  # a tokenizer_config.json lists every special token too
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_GO_FIELD = re.compile(r"\{\{[^{}]{0,200}?(?<![\w\])])\.(?:System|Prompt|Response|Messages)\b")

GO_TEMPLATE = "is a Go template, as Ollama uses, and not Jinja"


class UnusableTemplate(Exception):
    """Its message completes the sentence "The template ..."."""


def read_templates(path: Path) -> tuple[str, str | None]:
    """Returns the file's chat template, and the one for requests with tools if it has that too."""
    text = _read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _JSON_OBJECT.match(text) and path.suffix.lower() == ".json":
            raise UnusableTemplate(f"is damaged JSON ({error})") from None
        default, for_tools = text, None
    else:
        default, for_tools = _templates_in(value)
    if is_go_template(default):
        raise UnusableTemplate(GO_TEMPLATE)
    return default, for_tools


def is_go_template(text: str) -> bool:
    return "{%" not in text and bool(_GO_FIELD.search(text))


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise UnusableTemplate("is not a file")
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS)
    except UnicodeError:
        raise UnusableTemplate("is not UTF-8 text") from None
    except OSError as error:
        raise UnusableTemplate(f"can't be read ({error.strerror})") from None


def _templates_in(value: object) -> tuple[str, str | None]:
    """Transformers stores one template, or several under names, of which it uses `default` and `tool_use`."""
    stored = value.get("chat_template") if isinstance(value, dict) else value
    if isinstance(stored, str):
        return stored, None
    if isinstance(stored, list):
        stored = {str(item.get("name")): item.get("template") for item in stored if isinstance(item, dict)}
    named = {name: text for name, text in stored.items() if isinstance(text, str)} if isinstance(stored, dict) else {}
    if not named:
        raise UnusableTemplate("is JSON with no `chat_template` in it. Its repo may have a chat_template.jinja")
    if "default" in named:
        return named["default"], named.get("tool_use")
    if len(named) > 1:
        raise UnusableTemplate(f"holds the templates {', '.join(named):.200}, and none is named `default`")
    return next(iter(named.values())), None
