"""Chooses a model's template: the catalog's, else the file's own, else a plain transcript."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from llamaserve.chat.rendering.sandbox.environment import MOST_SOURCE
from llamaserve.core.errors import CatalogError
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import TEMPLATE_NAMES, ModelSpec

BUILT_INS = ", ".join(TEMPLATE_NAMES)


@dataclass(frozen=True)
class TemplateSource:
    text: str
    origin: str
    for_tools: str | None = None
    is_guess: bool = False  # nothing says what the model was trained on


def choose_template(spec: ModelSpec, info: ModelInfo) -> TemplateSource:
    where = spec.origins.get("template", "catalog")
    if isinstance(spec.template, Path):
        return TemplateSource(_read(spec.template, where), where)
    if spec.template in TEMPLATE_NAMES:
        return TemplateSource(builtin_template(spec.template), where)
    if spec.template:
        raise CatalogError(
            f"{where}: there is no template named {spec.template!r}. Give a file, or one of {BUILT_INS}."
        )
    own = info.template or info.tool_template or ""
    if own.strip() in TEMPLATE_NAMES:  # llama.cpp lets a file name a template
        return TemplateSource(builtin_template(own.strip()), "GGUF")
    if own.strip():
        return TemplateSource(own, "GGUF", info.tool_template)
    return TemplateSource(builtin_template("plain"), "default", is_guess=True)


def _read(path: Path, where: str) -> str:
    try:
        if path.is_file():  # opening a pipe would wait for ever
            with path.open(encoding="utf-8-sig") as file:
                return file.read(MOST_SOURCE + 1)
        problem = "is not a file"
    except UnicodeError:
        problem = "is not UTF-8 text"
    except OSError as error:
        problem = f"can't be read ({error.strerror})"
    raise CatalogError(f"{where}: the template {path} {problem}. Give a Jinja file, or one of {BUILT_INS}.")


def builtin_template(name: str) -> str:
    return files("llamaserve.chat.rendering").joinpath("templates", f"{name}.jinja").read_text("utf-8")
