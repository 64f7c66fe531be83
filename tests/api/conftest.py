import httpx
import pytest

from tests.support.puppet import Puppet
from tests.support.scripts import CHATML, agent, chatml
from tests.support.server import serve

CALL = ["<tool_call>\n", '{"name": "note",', ' "arguments": {"text": "', "milk", '"}}', "\n</tool_call>"]
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """One server for the tests of several dialects. Each model loads when a test first uses it."""
    models = {
        "hello": {"path": chatml("Hello", " there", ",", " moon", " 🌙", context=512), "aliases": ["team/greeter"]},
        "caller": agent(*CALL),
        "thinker": agent("Hmm", "m.", "\n</think>\n\n", "Four.", opened=r"<think>\n"),
        "counter": chatml('{"n":', " 4}", " and more"),
        "coder": Puppet(["return", " 42"], CHATML, ["<|im_start|>", *INFILL], eos="<|im_end|>"),
        "endless": {"path": chatml(" tick", " tock", loop_from=0, context=100_000), "context": 100_000},
        "unused": chatml("Never asked.", context=2048),
        "remote": {"hf": "example/never-fetched", "context": 8192},
        "vague": {"hf": "example/never-fetched-either"},
    }
    with serve(tmp_path_factory.mktemp("dialects"), models, env={"HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture(scope="session")
def http(scripted):
    with httpx.Client(base_url=scripted.url, timeout=120) as client:
        yield client
