"""`launch`, with stand-ins for the agents. tests/acceptance/test_real_agents.py has the real ones."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path, PurePosixPath

import httpx
import pytest

from llamaserve.cli.launch.agents import AGENTS, Target
from llamaserve.cli.launch.run import as_script
from tests.support.coding import TASK, assert_done, make_project, scripted_model
from tests.support.engines import write_program
from tests.support.scripts import chatml
from tests.support.server import llamaserve, serve, write_catalog

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="the scripted models run POSIX commands")]

ROOT = Path(__file__).parents[3]
STAND_IN = ROOT / "tests/support/stand_in_agent.py"


@pytest.fixture
def project(tmp_path, monkeypatch):
    for agent in AGENTS:
        code = f"import runpy; sys.argv[:1] = '', {agent!r}; runpy.run_path({str(STAND_IN)!r})"
        write_program(tmp_path / "programs", agent, code)
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("LLAMASERVE_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("PATH", f"{tmp_path / 'programs'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(make_project(tmp_path / "project"))
    return tmp_path / "project"


def use_catalog(tmp_path, monkeypatch, **models):
    monkeypatch.setenv("LLAMASERVE_CATALOG", str(write_catalog(tmp_path / "models", models)))


@pytest.mark.parametrize(
    ("agent", "trained", "window"),
    [("claude", 100_000, 65536), ("claude", 20_000, 20_000), *((each, 100_000, 32768) for each in list(AGENTS)[1:])],
)
def test_an_agent_reads_edits_and_runs_on_a_server_that_ends_with_it(
    agent, trained, window, project, tmp_path, monkeypatch
):
    use_catalog(tmp_path, monkeypatch, m=scripted_model(agent, project, context=trained))
    monkeypatch.setenv("LLAMASERVE_API_KEY", "secret")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("STATUS", "7")
    result = llamaserve("launch", agent, "--", "--flag", TASK)
    assert result.returncode == 7, result.stderr
    assert_done(project)
    found = json.loads(result.stdout)
    assert (found["window"], found["arguments"][-2:]) == (window, ["--flag", TASK])
    assert ("--bare" in found["arguments"]) == ("--bare" in result.stderr) == (window == 20_000)
    assert "secret" not in result.stdout + result.stderr and not (tmp_path / "home").exists()
    with pytest.raises(httpx.ConnectError):
        httpx.get(found["url"], trust_env=False)


def test_a_running_server_is_used_and_the_printed_settings_work_by_hand(project, tmp_path, monkeypatch):
    name = "1.5 it's $mine"
    with serve(tmp_path / "server", {"other": chatml("Hi."), name: scripted_model("codex", project)}) as server:
        monkeypatch.setenv("LLAMASERVE_PORT", server.url.rpartition(":")[2])
        result = llamaserve("launch", "codex", "--model", name, "--print", "--", TASK)
        assert "Started" not in result.stderr and "needs about 16384" in result.stderr
        assert not (project / "ran.txt").exists()
        subprocess.run(["sh", "-c", result.stdout], check=True)
    assert_done(project)


def test_a_port_that_another_program_holds_is_passed_over(project, tmp_path, monkeypatch):
    use_catalog(tmp_path, monkeypatch, m=scripted_model("aider", project))
    with socket.create_server(("127.0.0.1", int(os.environ["LLAMASERVE_PORT"]))):
        assert llamaserve("launch", "aider", "--catalog", os.environ["LLAMASERVE_CATALOG"], "--", TASK).returncode == 0
    assert_done(project)


def test_a_server_stays_for_a_second_agent(project, tmp_path, monkeypatch):
    use_catalog(tmp_path, monkeypatch, m=chatml("Hi."))
    write_program(tmp_path / "programs", "aider", "print('ready', flush=True); input()")

    def start():
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen([sys.executable, "-m", "llamaserve", "launch", "aider"], text=True, **pipes)
        assert process.stdout.readline() == "ready\n"
        return process

    with start() as first, start() as second:
        print(file=first.stdin, flush=True)
        assert any("Another agent uses this server" in line for line in first.stderr)
        assert llamaserve("ps").returncode == 0
        second.terminate()
        assert (second.wait(), first.wait()) == (128 + 15, 0)


def test_a_missing_agent_gets_its_install_command_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = llamaserve("launch", "codex")
    assert result.returncode == 1
    assert (
        result.stderr
        == "error: Codex is not installed, or not on the PATH. To install it: npm install -g @openai/codex\n"
    )


@pytest.mark.parametrize("agent", AGENTS)
def test_the_docs_have_the_settings_that_are_printed(agent):
    target = Target("http://127.0.0.1:8080", "none", "qwen3.5-4b", 32768, PurePosixPath("/home/you/agents"))
    settings = AGENTS[agent].settings(target)
    assert as_script([agent, *settings.arguments], settings) in (ROOT / "docs/apps.md").read_text(encoding="utf-8")
