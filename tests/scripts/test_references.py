import re

import jsonschema
import pytest
import yaml

from llamaserve.registry.catalog.file import parse_catalog
from llamaserve.registry.catalog.shipped import SHIPPED_PATH
from scripts.catalog_schema import catalog_schema
from scripts.references import FOLDER, references


def test_the_references_are_current():
    stale = [name for name, text in references().items() if (FOLDER / name).read_text(encoding="utf-8") != text]
    assert not stale, "run `make docs`"


def test_a_command_is_given_as_it_must_be_typed():
    commands = references()["commands.md"]
    assert "llamaserve launch [OPTIONS] AGENT [-- ARGS]\n" in commands
    assert "llamaserve service COMMAND\n" in commands and "llamaserve service stop\n```\n\n## " in commands
    assert r"`--log-level debug\|info\|warning`" in commands


def test_the_schema_and_the_reader_take_the_shipped_catalog_and_the_manuals():
    manual = re.findall(r"```yaml\n(.*?)```", (FOLDER.parent / "models.md").read_text(encoding="utf-8"), re.DOTALL)
    assert manual
    for text in (SHIPPED_PATH.read_text(encoding="utf-8"), *manual):
        jsonschema.validate(yaml.safe_load(text), catalog_schema())
        parse_catalog(text.encode(), SHIPPED_PATH)


@pytest.mark.parametrize(
    "text",
    [
        "model: {}",
        "models: {m: {context: 8k}}",
        "models: {m: {path: m.gguf, contxt: 8k}}",
        "models: {m: {path: m.gguf, kv_cache: q5}}",
        "models: {m: {path: m.gguf, sampling: {top_p: 3}}}",
        "defaults: {path: m.gguf}",
    ],
)
def test_the_schema_refuses_a_mistake(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), catalog_schema())
