"""Writes docs/reference/ from the code. `make docs` runs it."""

import inspect
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

from llamaserve.cli.main import app
from llamaserve.core.model.spec import GROUPS, Entry
from llamaserve.core.units import format_size
from llamaserve.registry.catalog.entry import SYNONYMS
from llamaserve.registry.catalog.file import TOP_KEYS
from llamaserve.settings import Settings
from scripts.catalog_schema import Schema, catalog_schema, forms

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NAMED_FORMS = {"gpu_memory": "a size, such as `6GiB`", "idle_unload": "a time, such as `10m`"}
NAMED_FORMS |= {"adapters": "paths or repos, each alone or as `{path, scale}`", "template_vars": "names and values"}
NAMED_FORMS |= {"expert_cache": "`auto`, `off`, or a size, such as `2GiB`"}


def references() -> dict[str, str]:
    return {
        "commands.md": _page("Commands", _commands()),
        "settings.md": _page("Server settings", _settings()),
        "catalog.md": _page("Catalog keys", _catalog()),
        "catalog.schema.json": json.dumps(catalog_schema(), indent=2) + "\n",
    }


def _commands() -> Iterator[str]:
    yield "`llamaserve` and `python -m llamaserve` are the same program. Each command takes `--help`."
    for name, command in _command_table().items():
        yield f"## {name}"
        yield inspect.cleandoc(command.help)
        yield f"```sh\n{_synopsis(name, command)}\n```"
        if rows := [[f"`{_usage(param)}`", param.help or ""] for param in command.params]:
            yield _table(["Argument", "Meaning"], rows)


def _synopsis(name: str, command: Any) -> str:
    """Returns how the command is written. The options go first, since whatever follows `--` is an argument."""
    arguments = [param.metavar for param in command.params if param.param_type_name == "argument"]
    options = ["[OPTIONS]"] if len(arguments) < len(command.params) else []
    needs_subcommand = hasattr(command, "commands") and not command.invoke_without_command
    return " ".join(["llamaserve", name, *options, *arguments, *(["COMMAND"] if needs_subcommand else [])])


def _usage(param: Any) -> str:
    if param.param_type_name == "argument":
        return str(param.metavar)
    return ", ".join(param.opts) + ("" if param.is_flag else f" {param.metavar or param.name.upper()}")


def _settings() -> Iterator[str]:
    flags = {param.name: _usage(param).split()[0] for param in _command_table()["serve"].params}
    yield (
        "A flag of `llamaserve serve` wins over its variable, and the variable over the default. "
        "In Python, pass the same names in lower case to `llamaserve.Settings`. "
        "A list has commas between its items."
    )
    rows = (
        [
            f"`LLAMASERVE_{name.upper()}`",
            f"`{flags[name]}`" if name in flags else "",
            _default(field),
            field.description,
        ]
        for name, field in Settings.model_fields.items()
    )
    yield _table(["Variable", "Flag", "Default", "Meaning"], rows)
    yield "`LLAMASERVE_ENGINE_INDEX` is read when an engine is installed: see [Install](../install.md#use-a-mirror)."


def _catalog() -> Iterator[str]:
    yield "[Models](../models.md) shows how to write a catalog. Editors can use [its schema](catalog.schema.json)."
    yield "## Top level"
    yield _table(["Key", "Meaning"], ([f"`{key}`", meaning] for key, meaning in TOP_KEYS.items()))
    yield "## A model"
    yield _keys(Entry)
    for group, model in GROUPS.items():
        yield f"## `{group}`"
        yield _keys(model)
    yield "## Other programs' names"
    yield (
        "An entry may use these in place of ours. `mmproj` and `lora` are llama.cpp's flags, and the others are "
        "llama-cpp-python's arguments. `rope_freq_scale` is 1 / `rope.factor`, and `n_gpu_layers: -1` means all. "
        "For `n_ctx`, `rope_freq_base` and `rope_freq_scale`, 0 means the model's own value. "
        "Two spellings that disagree are an error."
    )
    yield _table(["Name", "Sets"], ([f"`{synonym}`", f"`{key}`"] for synonym, key in SYNONYMS.items()))


def _keys(model: type[BaseModel]) -> str:
    values = {name: ", ".join(dict.fromkeys(map(_in_words, own))) for name, own in forms(model).items()} | NAMED_FORMS
    rows = (
        [f"`{name}`", values[name], _default(field), field.description] for name, field in model.model_fields.items()
    )
    return _table(["Key", "Values", "Default", "Meaning"], rows)


def _in_words(form: Schema) -> str:
    if words := form.get("enum") or ([form["const"]] if "const" in form else None):
        return ", ".join(f"`{word}`" for word in words)
    if form.get("type") not in ("integer", "number"):
        return {"string": "text", "boolean": "`true`, `false`", "array": "texts"}.get(form.get("type", ""), "see below")
    if "exclusiveMinimum" in form:
        return f"above {form['exclusiveMinimum']:g}"
    most = form.get("maximum", 2**31)
    return f"{form['minimum']:g} or more" if most >= 2**24 else f"{form['minimum']:g} to {most:g}"


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.default_factory or isinstance(value, BaseModel) or value in (None, (), [], {}):
        return ""
    if isinstance(value, ByteSize) and value:
        return f"`{format_size(value).replace(' ', '')}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _command_table() -> dict[str, Any]:
    table = {}
    for name, command in typer.main.get_group(app).commands.items():
        table[name] = command
        inner = getattr(command, "commands", {})
        table |= {f"{name} {each}": inner[each] for each in inner if not inner[each].hidden}
    return table


def _table(headings: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _page(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join(["<!-- Generated from the code by `make docs`. -->", f"# {title}", *blocks]) + "\n"


if __name__ == "__main__":
    for file_name, text in references().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8", newline="\n")
