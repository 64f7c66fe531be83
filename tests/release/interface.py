"""Every name that programs and scripts may rely on, one a line."""

import re
from importlib.metadata import entry_points
from inspect import signature
from pathlib import Path
from typing import get_args

import typer
from pydantic import AliasChoices, BaseModel

import llamaserve
from llamaserve.app import ROUTES
from llamaserve.cli.main import app
from scripts.catalog_schema import catalog_schema


def interface():
    return sorted({*_commands(), *_python(), *_catalog_keys(), *_routes(), *_make_targets()})


def _commands():
    yield from (f"program {script.name}" for script in entry_points(group="console_scripts", name="llamaserve"))
    group = typer.main.get_group(app)
    for name, command in {"llamaserve": group, **group.commands}.items():
        yield f"command {name}"
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        yield from (f"command {name} argument {place}" for place in range(len(arguments)))
        yield from (f"command {name} {flag}" for param in command.params for flag in param.opts if flag[0] == "-")


def _python():
    yield from (f"python {name}" for name in llamaserve.__all__ if getattr(llamaserve, name))
    yield from (f"python create_app({name})" for name in signature(llamaserve.create_app).parameters)
    for name in llamaserve.Settings.model_fields:
        yield f"python Settings({name})"
        yield f"variable {llamaserve.Settings.model_config['env_prefix']}{name.upper()}"


def _catalog_keys():
    schema = catalog_schema()
    yield from (f"catalog {key}" for key in schema["properties"])
    for key, value in schema["definitions"]["entry"]["properties"].items():
        yield f"catalog entry {key}"
        yield from (f"catalog entry {key}.{inner}" for inner in value.get("properties", ()))


def _routes():
    for route in ROUTES:
        yield f"route {route.method} {route.path}"
        yield from (f"route {route.method} {route.path} {field}" for field in _fields(route.body))


def _fields(kind, outer=()):
    """The fields of every model in a type, however deep, under each of their spellings."""
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        yield from (field for part in get_args(kind) for field in _fields(part, outer))
    elif kind not in outer:
        yield from getattr(kind, "synonyms", ())
        for name, field in kind.model_fields.items():
            alias = field.validation_alias or name
            for spelling in alias.choices if isinstance(alias, AliasChoices) else [alias]:
                yield spelling
                yield from (f"{spelling}.{inner}" for inner in _fields(field.annotation, (*outer, kind)))


def _make_targets():
    makefile = (Path(__file__).parents[2] / "Makefile").read_text(encoding="utf-8")
    return [f"make {target}" for target in re.findall(r"^([a-z-]+):", makefile, re.MULTILINE)]
