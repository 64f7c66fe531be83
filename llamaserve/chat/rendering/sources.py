"""Chooses a model's template: the catalog's, else the file's own, else its store's, else a plain transcript."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from llamaserve.chat.rendering.template_files import GO_TEMPLATE, UnusableTemplate, is_go_template, read_templates
from llamaserve.core.errors import CatalogError
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import TEMPLATE_NAMES, ModelSpec

BUILT_INS = ", ".join(TEMPLATE_NAMES)

_FIX = f"Give a Jinja file, or one of {BUILT_INS}."
_UNKNOWN_FORMAT = (
    "The file has no chat template, and Ollama's template for it is of a format that llamaserve does not have. "
    "Give the model a catalog entry with its `path`, and with `template:` set to a Jinja file."
)


@dataclass(frozen=True)
class TemplateSource:
    text: str
    origin: str
    for_tools: str | None = None
    is_guess: bool = False  # nothing says what the model was trained on
    fault: str = ""  # why the model can't chat; the text is then only a stand-in


def choose_template(spec: ModelSpec, info: ModelInfo) -> TemplateSource:
    if spec.template:
        return _from_catalog(spec.template, spec.origins.get("template", "catalog"))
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
    return TemplateSource(builtin_template("plain"), origin, fault=_UNKNOWN_FORMAT)


def _from_catalog(template: Path | str, where: str) -> TemplateSource:
    if template in TEMPLATE_NAMES:
        return TemplateSource(builtin_template(str(template)), where)
    if is_go_template(str(template)):
        raise CatalogError(f"{where}: the template {GO_TEMPLATE}. {_FIX}")
    if isinstance(template, str):
        raise CatalogError(f"{where}: there is no template named {template!r}. {_FIX}")
    try:
        default, for_tools = read_templates(template)
    except UnusableTemplate as problem:
        raise CatalogError(f"{where}: the template {template} {problem}. {_FIX}") from None
    return TemplateSource(default, where, for_tools)


def builtin_template(name: str) -> str:
    return files("llamaserve.chat.rendering").joinpath("templates", f"{name}.jinja").read_text("utf-8")
