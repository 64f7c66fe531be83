import socket
import subprocess
import sys
from contextlib import closing

import openai
import psutil
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.model.spec import ModelSpec
from llamaserve.llama import native
from llamaserve.llama.loading.devices import list_devices
from llamaserve.llama.loading.model import load
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.probe import find_devices
from scripts.published_models import real_model
from tests.support.nodes import node
from tests.support.scripts import chatml
from tests.support.server import serve, wait_until


def ask(server, model, question="Hi", **options):
    messages = [{"role": "user", "content": question}]
    return server.openai.chat.completions.create(model=model, messages=messages, temperature=0, **options).choices[0]


@pytest.mark.real_model
def test_a_model_split_over_two_nodes_gives_the_local_reply(tmp_path):
    entry = {"path": real_model("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"), "context": 1024}
    with node() as first, node() as second:
        rpc = [first.address, second.address]
        plan = Planner(tmp_path / "cache").plan(
            ModelSpec(name="m", context=1024, rpc=rpc), ModelFiles.of(entry["path"])
        )
        assert min(plan.options.split[:2]) > 0
        with serve(tmp_path, {"local": entry | {"gpu_layers": 0}, "split": entry | {"rpc": rpc}}) as server:
            local, split = (
                ask(server, name, "Why is the sky blue?", max_tokens=40, logprobs=True, top_logprobs=2).logprobs.content
                for name in ("local", "split")
            )
    assert len(local) == 40
    if differs := next((here for here, there in zip(local, split, strict=False) if here.token != there.token), None):
        assert differs.top_logprobs[0].logprob - differs.top_logprobs[1].logprob < 0.1
    else:
        assert len(split) == 40


@pytest.mark.slow
def test_a_held_or_dead_node_is_named_and_costs_no_other_model(tmp_path):
    with node() as only:
        remote = {"path": chatml("Hello"), "rpc": [only.address]}
        with serve(tmp_path, {"local": chatml("Hello"), "holder": remote, "second": remote}) as server:
            assert ask(server, "holder").message.content == "Hello"
            with pytest.raises(openai.APIError, match=f"{only.address} is held by another model"):
                ask(server, "second")
            with pytest.raises(ModelUnavailable, match=f"{only.address} is held by another model"):
                Planner(tmp_path / "cache").plan(
                    ModelSpec(name="m", rpc=[only.address]), ModelFiles.of(tmp_path / "second.gguf")
                )

            (engine,) = psutil.Process(only.process.pid).children()
            only.process.kill()
            wait_until(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
            with pytest.raises(openai.APIError):
                ask(server, "holder")
            with pytest.raises(openai.APIError, match=f"{only.address} is unreachable"):
                ask(server, "second")
            assert ask(server, "local").message.content == "Hello"


def test_a_port_in_use_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "llamaserve", "node", "--port", str(taken.getsockname()[1])]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "in use" in line


def test_an_engine_without_rpc_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(native, "backend_by_name", lambda _: None)
    with pytest.raises(ModelUnavailable, match=r"no RPC.* engine install source"):
        list_devices(["127.0.0.1:50052"])


def test_layers_that_reach_no_device_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("llamaserve.llama.loading.devices.local_gpus", list)
    chatml("Hello").write(path := tmp_path / "model.gguf")
    with closing(load(LoadOptions(files=ModelFiles.of(path), context=512, gpu_layers=2), threads=1)) as loaded:
        assert loaded.report.device_buffers == {}
        assert [notice.code for notice in loaded.report.notices] == ["gpu_unused"]


def test_a_node_announces_itself_once_and_only_when_it_listens():
    with node() as only:
        assert find_devices([only.address])  # which takes several of the node's polls
        only.process.kill()
        assert "Offering" not in only.process.stderr.read()
