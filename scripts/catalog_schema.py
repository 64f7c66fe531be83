"""The catalog's JSON Schema, for editors. It takes the usual spellings; the reader takes a few more."""

from typing import Any

from pydantic import BaseModel

from llamaserve.core.model.spec import GROUPS, Entry
from llamaserve.registry.catalog.entry import SYNONYMS
from llamaserve.registry.catalog.file import OWN_KEYS, TOP_KEYS, VERSION

Schema = dict[str, Any]

TEXTS = {"type": ["array", "string", "null"], "items": {"type": "string"}}
AMOUNT = {"type": "string", "pattern": r"^-?[0-9.][0-9A-Za-z.,_+ -]*$"}  # 8k, 1e6, 6GiB, 10m
SWITCH = {"enum": [True, False, "on", "off", "yes", "no"]}
ALSO: dict[str, list[Schema]] = {
    "gpu_layers": [{"const": -1}],
    "gpu_memory": [{"const": "auto"}],
    "expert_cache": [SWITCH, {"const": 0}],
    "idle_unload": [{"enum": ["never", "off", -1]}],
    "image_tokens": [{"const": "auto"}],
    "projector": [SWITCH],
    "draft": [SWITCH],
    "max_tokens": [{"const": -1}],
    "speculation": [SWITCH],
    "thinking": [SWITCH, {"enum": ["auto", "none", 0]}],
    "system": [{"const": ""}],
}
ADAPTER = {
    "type": ["string", "object"],
    "additionalProperties": False,
    "properties": {"path": {"type": "string"}, "hf": {"type": "string"}, "scale": {"type": "number"}},
}
ADAPTERS = {"anyOf": [ADAPTER, {"type": ["array", "null"], "items": ADAPTER}]}


def catalog_schema() -> Schema:
    entry = _keys(Entry) | {
        synonym: {"description": f"Another program's name, which sets `{key}`.", "type": ["number", "string"]}
        for synonym, key in SYNONYMS.items()
    }
    entry |= {key: {"description": entry[key]["description"], **ADAPTERS} for key in ("adapters", "lora")}
    top: Schema = {
        "version": {"const": VERSION},
        "default": {"type": ["string", "null"]},
        "defaults": {"allOf": [{"$ref": "#/definitions/entry"}, {"properties": dict.fromkeys(OWN_KEYS, False)}]},
        "folders": TEXTS,
        "models": {
            "type": ["object", "null"],
            "additionalProperties": {
                "type": "object",
                "allOf": [{"$ref": "#/definitions/entry"}],
                "anyOf": [{"required": ["path"]}, {"required": ["hf"]}],
            },
        },
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "llamaserve catalog",
        **_section({key: {"description": TOP_KEYS[key], **top[key]} for key in TOP_KEYS}),
        "patternProperties": {"^x-": {"description": "A place for anchors."}},
        "definitions": {"entry": _section(entry)},
    }


def forms(model: type[BaseModel]) -> dict[str, list[Schema]]:
    """For each field, the schemas of the values that it holds."""
    left_out = ("default", "description", "format", "title")
    return {
        name: [
            {keyword: value for keyword, value in sorted(form.items()) if keyword not in left_out}
            for form in field.get("anyOf", [field])
            if form.get("type") != "null"
        ]
        for name, field in model.model_json_schema()["properties"].items()
    }


def _section(keys: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": False, "properties": keys}


def _keys(model: type[BaseModel]) -> Schema:
    keys = {}
    for name, own in forms(model).items():
        typed = [*own, *(more for form in own for more in _as_typed(form)), *ALSO.get(name, []), {"type": "null"}]
        distinct = [form for index, form in enumerate(typed) if form not in typed[:index]]
        schema = _section(_keys(GROUPS[name])) if name in GROUPS else {"anyOf": distinct}
        keys[name] = {"description": model.model_fields[name].description, **schema}
    return keys


def _as_typed(form: Schema) -> list[Schema]:
    match form.get("type"):
        case "integer" | "number":
            return [AMOUNT]
        case "boolean":
            return [SWITCH]
        case "array":
            return [{"type": "string"}]
        case "string" if words := form.get("enum"):
            return [{"enum": [word.upper() for word in words]}]
    return []
