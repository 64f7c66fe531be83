"""Values that YAML reads otherwise than their authors mean."""

import re
from operator import attrgetter
from pathlib import Path

import httpx
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from llamaserve.core.errors import CatalogError
from llamaserve.registry.catalog.entry import KEYS, SYNONYMS
from llamaserve.registry.catalog.file import parse_catalog
from tests.release.stored import SAMPLES
from tests.support.properties import damaged, seeded
from tests.support.scripts import chatml
from tests.support.server import llamaserve, serve

PATH = Path("/home/me/models.yaml").absolute()
LINE = re.compile(rf"{re.escape(str(PATH))}:\d+: ")


def read(key, typed, defaults=""):
    text = f"defaults: {{{defaults}}}\nmodels:\n  m:\n    path: m.gguf\n    {key}: {typed}\n"
    spec = parse_catalog(text.encode(), PATH).models["m"]
    return attrgetter(SYNONYMS.get(key, key))(spec), [warning.message for warning in spec.lint_warnings]


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("stop", "[INST]", ("[INST]",)),
        ("stop", "[/INST]", ("[/INST]",)),
        ("stop", "[[INST], [END], </s>]", ("[INST]", "[END]", "</s>")),
        ("stop", "\n      - [END]\n      - END", ("[END]", "END")),
        ("stop", "\n      - END  # a comment\n      - # none yet", ("END",)),
        ("stop", "['INST']", ("INST",)),
        ("stop", "[</s>]", ("</s>",)),
        ("stop", r"'\nUser:'", ("\nUser:",)),
        ("stop", r"[\n\n, '\r\n\t']", ("\n\n", "\r\n\t")),
        ("stop", r'"\\nUser:"', (r"\nUser:",)),
        ("stop", r"\end{code}", (r"\end{code}",)),
        ("stop", "<|im_end|>, </s>", ("<|im_end|>", "</s>")),
        ("stop", "'Sure, here'", ("Sure, here",)),
        ("stop", "# none yet", ()),
        ("sampling.dry_sequence_breakers", r"['\n', ':']", ("\n", ":")),
        ("aliases", "a, b", ("a", "b")),
        ("aliases", "'a;b,'", ("a", "b")),
        ("aliases", "['a, b']", ("a, b",)),
        ("aliases", "[lone]", ("lone",)),
        ("rpc", "a:1, b:2", ("a:1", "b:2")),
        ("context", "32.000", 32_000),
        ("n_ctx", "1.048.576", 2**20),
        ("context", "4096.000", 4096),
        ("max_tokens", "2.000", 2000),
        ("rope_freq_base", "500.000", 500_000),
        ("rope.factor", "2,500", 2.5),
        ("sampling.temperature", "0,7", 0.7),
        ("sampling.temperature", "1,200", 1.2),
        ("sampling.temperature", "1.200", 1.2),
        ("gpu_memory", "1,5 GiB", 3 * 2**29),
        ("expert_cache", "2 GiB", 2**31),
        ("expert_cache", "no", "off"),
        ("expert_cache", "0", "off"),
        ("devices", "CUDA0, CUDA1", ("CUDA0", "CUDA1")),
        ("devices", "auto", ()),
        ("thinking", "1", "on"),
    ],
)
def test_a_plain_meaning_is_taken_in_silence(key, typed, meant):
    assert read(key, typed) == (meant, [])


@pytest.mark.parametrize(
    ("key", "typed", "kept", "spellings"),
    [
        ("stop", "[END]", ("END",), {'"[END]"': ("[END]",), '["END"]': ("END",)}),
        ("stop", r"'\nuser:'", (r"\nuser:",), {r'"\nuser:"': ("\nuser:",), r'"\\nuser:"': (r"\nuser:",)}),
        ("stop", "END, STOP", ("END, STOP",), {'["END", "STOP"]': ("END", "STOP"), '"END, STOP"': ("END, STOP",)}),
        ("stop", "<a> <b>", ("<a> <b>",), {'["<a>", "<b>"]': ("<a>", "<b>")}),
        ("stop", "none", ("none",), {"[]": (), '"none"': ("none",)}),
        ("stop", "#END", (), {'"#END"': ("#END",)}),
        ("stop", "\n      - a\n      - #END", ("a",), {'"#END"': ("#END",)}),
        ("stop", "Step #2", ("Step",), {'"Step #2"': ("Step #2",), '"Step"': ("Step",)}),
        ("stop", "END\u200b", ("END\u200b",), {r'"END\u200b"': ("END\u200b",)}),
        ("system", "Use # for titles", "Use", {'"Use # for titles"': "Use # for titles"}),
        ("system", r"One.\nTwo.", r"One.\nTwo.", {r'"One.\nTwo."': "One.\nTwo."}),
        ("system", "off", "off", {'""': None}),
        ("context", "32", 32, {"32k": 32768, '"32"': 32}),
        ("idle_unload", "3.600", 3.6, {"3600": 3600, "3.6": 3.6}),
        ("gpu_memory", "6.000MB", 6 * 10**6, {"6000MB": 6 * 10**9, "6MB": 6 * 10**6}),
        ("sampling.repeat_last_n", "2.000", 2, {"2000": 2000}),
        ("sampling.temperature", "07", 7, {"0.7": 0.7}),
        ("max_tokens", "null", 300, {"none": None}),
    ],
)
def test_two_meanings_get_a_warning_whose_spellings_settle_it(key, typed, kept, spellings):
    value, (warning,) = read(key, typed, "max_tokens: 300")
    assert value == kept and warning.startswith(f"{PATH}:5: `{key}` ")
    for spelling, meant in spellings.items():
        assert spelling in warning and read(key, spelling, "max_tokens: 300") == (meant, [])


@pytest.mark.slow
def test_a_warning_is_in_the_log_and_in_show_and_doctor_once(tmp_path):
    with serve(tmp_path, {"m": {"path": chatml("Hi."), "stop": "A, B"}}) as server:
        server.wait_for_log("models.yaml:5: `stop` is read as one text")
        server.catalog.write_text("defaults: {stop: [END]}\nmodels: {m: {path: m.gguf}}")
        httpx.get(f"{server.url}/v1/models", timeout=60)
        server.wait_for_log(warning := "models.yaml:1: `stop` is read as")
    for command in (["show", "m"], ["doctor"], ["doctor", "m"]):
        result = llamaserve(*command, "--catalog", server.catalog)
        assert " ".join((result.stdout + result.stderr).split()).count(warning) == 1


texts = st.text("abEND[]<>/|\\n#&,:'\" \n\té", min_size=1, max_size=8)
settings = st.fixed_dictionaries(
    {},
    optional={
        "stop": st.lists(texts, max_size=3),
        "system": texts,
        "aliases": st.lists(st.text("abc,; ", max_size=4).map(lambda name: f"x{name}x"), max_size=3),
        "context": st.integers(129, 2**24),
        "max_tokens": st.integers(1, 2**24),
        "idle_unload": st.integers(0, 10**8),
    },
)


@seeded(150)
@given(settings, st.sampled_from(",._"), st.booleans())
def test_quoted_texts_and_grouped_numbers_come_back_as_they_were(values, separator, is_flow):
    typed = values | {key: f"{values[key]:,}".replace(",", separator) for key in values.keys() & {"max_tokens"}}
    text = yaml.safe_dump({"models": {"m": typed | {"hf": "o/m"}}}, default_style='"', default_flow_style=is_flow)
    spec = parse_catalog(text.encode(), PATH).models["m"]
    assert (spec.model_dump(mode="json", include=set(values)), spec.lint_warnings) == (values, ())


FRAGMENTS = [
    ".000",
    ",000",
    "1.000.000",
    "[INST]",
    "[a]",
    "\\n",
    "null",
    "none",
    "<<: ",
    "- ",
    "9" * 30,
    "e999",
    "٣",
    "²",
]
FRAGMENTS += ["<a>", "h30", "!!binary ", '"\\ud800"', "\n    ", *"0123456789#&*!|>?,;:'\"[]{}\\ \t\n\xa0\u200b"]


def check(text):
    try:
        messages = [warning.message for warning in parse_catalog(text.encode(), PATH).lint_warnings]
    except CatalogError as error:
        messages = [error.message]
    assert all(LINE.match(message) and len(message.encode()) < 1000 for message in messages)


@seeded(200)
@given(damaged((SAMPLES / "catalog.yaml").read_text(encoding="utf-8"), FRAGMENTS))
def test_a_damaged_catalog_loads_or_is_refused_and_each_message_has_its_line(text):
    check(text)


@seeded(400)
@given(st.sampled_from([*KEYS, *SYNONYMS]), st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join))
def test_any_mix_of_slips_loads_or_is_refused_and_each_message_has_its_line(key, typed):
    check(f"defaults: {{stop: a, context: 4k}}\nmodels:\n  m:\n    hf: o/m\n    {key}: {typed}\n")
