"""Chooses a model's template: the catalog's, else the GGUF's, else the one Ollama names, else a plain transcript."""

import json
import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import TEMPLATE_NAMES, ModelSpec

BUILT_INS = ", ".join(TEMPLATE_NAMES)

_MAX_FILE_LENGTH = 2**25  # a tokenizer_config.json lists every special token too
_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_GO_FIELD = re.compile(r"\{\{[^{}]{0,200}?(?<![\w\])])\.(?:System|Prompt|Response|Messages)\b")
_GO_TEMPLATE = "is a Go template, as Ollama uses, and not Jinja"
_FIX = f"Give a Jinja file, or one of {BUILT_INS}."
_UNKNOWN_FORMAT = (
    "The file has no chat template, and Ollama's template for it is of a format that llamaserve does not have. "
    "Give the model a catalog entry with its `path`, and with `template:` set to a Jinja file."
)


@dataclass(frozen=True)
class TemplateSource:
    text: str
    origin: str  # "GGUF", "default", or a place in the catalog
    for_tools: str | None = None  # a second template, for requests with tools
    is_guess: bool = False  # nothing says what the model was trained on
    error: str = ""  # why the model can't chat; the text is then only a stand-in


def choose_template(spec: ModelSpec, info: ModelInfo) -> TemplateSource:
    if spec.template:
        return _load_catalog_template(spec.template, spec.origins.get("template", "catalog"))
    own = info.template or info.tool_template or ""
    if own.strip() in TEMPLATE_NAMES:  # llama.cpp lets a file name a template
        return TemplateSource(builtin_template(own.strip()), "GGUF")
    if own.strip():
        return TemplateSource(own, "GGUF", info.tool_template)
    if not spec.fallback_template:
        return TemplateSource(builtin_template("plain"), "default", is_guess=True)
    origin = spec.origins.get("fallback_template", "catalog")
    if spec.fallback_template in TEMPLATE_NAMES:
        return TemplateSource(builtin_template(spec.fallback_template), origin)
    return TemplateSource(builtin_template("plain"), origin, error=_UNKNOWN_FORMAT)


def _load_catalog_template(template: Path | str, where: str) -> TemplateSource:
    if template in TEMPLATE_NAMES:
        return TemplateSource(builtin_template(str(template)), where)
    if _is_go_template(str(template)):
        raise CatalogError(f"{where}: the template {_GO_TEMPLATE}. {_FIX}")
    if isinstance(template, str):
        raise CatalogError(f"{where}: there is no template named {template!r}. {_FIX}")
    try:
        default, for_tools = _read_template_file(template)
    except _UnusableTemplate as problem:
        raise CatalogError(f"{where}: the template {template} {problem}. {_FIX}") from None
    return TemplateSource(default, where, for_tools)


def builtin_template(name: str) -> str:
    return files("llamaserve.chat.rendering").joinpath("templates", f"{name}.jinja").read_text("utf-8")


class _UnusableTemplate(Exception):
    """A template file can't be used. The message completes the sentence "The template ..."."""


def _read_template_file(path: Path) -> tuple[str, str | None]:
    """Returns the chat template of a Jinja or JSON file, and the one for requests with tools if it has that too."""
    text = _read_text(path)
    try:
        default, for_tools = _templates_from_json(json.loads(text))
    except (ValueError, RecursionError) as error:
        if _JSON_OBJECT.match(text) and path.suffix.lower() == ".json":
            raise _UnusableTemplate(f"is damaged JSON ({error})") from None
        default, for_tools = text, None
    if _is_go_template(default):
        raise _UnusableTemplate(_GO_TEMPLATE)
    return default, for_tools


def _is_go_template(text: str) -> bool:
    return "{%" not in text and bool(_GO_FIELD.search(text))


def _read_text(path: Path) -> str:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise _UnusableTemplate("is not a file")
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MAX_FILE_LENGTH)
    except UnicodeError:
        raise _UnusableTemplate("is not UTF-8 text") from None
    except OSError as error:
        raise _UnusableTemplate(f"can't be read ({error.strerror})") from None


def _templates_from_json(value: object) -> tuple[str, str | None]:
    """Returns the `default` and `tool_use` templates of a Transformers file, which has one or several by name."""
    stored = value.get("chat_template") if isinstance(value, dict) else value
    if isinstance(stored, str):
        return stored, None
    if isinstance(stored, list):
        stored = {str(item.get("name")): item.get("template") for item in stored if isinstance(item, dict)}
    named = {name: text for name, text in stored.items() if isinstance(text, str)} if isinstance(stored, dict) else {}
    if not named:
        raise _UnusableTemplate("is JSON with no `chat_template` in it. Its repo may have a chat_template.jinja")
    if "default" in named:
        return named["default"], named.get("tool_use")
    if len(named) > 1:
        raise _UnusableTemplate(f"holds the templates {', '.join(named):.200}, and none is named `default`")
    return next(iter(named.values())), None
