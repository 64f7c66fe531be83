import socket

import pytest

from tests.support.scripts import agent, chatml
from tests.support.server import llamaserve, serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "hello": {"path": chatml("Hi", " \x1b[2J[bold]there."), "aliases": ["hi"], "idle_unload": "10m"},
        "thinker": {"path": agent("<think>\n", "Hmm.", "\n</think>\n\n", "Four", " more"), "max_tokens": 4},
    }
    with serve(tmp_path_factory.mktemp("chat"), models, "--api-key", "key") as server:
        yield server


@pytest.fixture
def run(server, monkeypatch):
    monkeypatch.setenv("LLAMASERVE_PORT", server.url.rpartition(":")[2])
    monkeypatch.setenv("LLAMASERVE_API_KEY", "key")
    return llamaserve


@pytest.fixture
def no_server(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LLAMASERVE_PORT", str(closed.getsockname()[1]))
        yield


def test_a_prompt_prints_the_answer_alone_and_as_text(run):
    assert run("chat", "hi", "Hello").stdout == "Hi \\x1b[2J[bold]there.\n"


def test_thinking_and_warnings_go_to_standard_error(run):
    result = run("chat", "thinker", "-", stdin="2+2?")
    assert result.stdout == "Four\n"
    assert "Hmm." in result.stderr
    assert "warning: The reply was cut" in result.stderr


def test_a_conversation_keeps_its_history_until_it_is_cleared(run, server):
    result = run("chat", stdin='one\n"""two\nlines"""\n/clear\nthree!!!\n/bye\nunsaid\n')
    assert result.stdout.count("there.") == 3
    server.wait_for_log(r"hello: 22 prompt tokens.*\n.*hello: 71 prompt tokens.*\n.*hello: 27 prompt tokens")


def test_piped_text_arrives_whole(run, server):
    run("chat", "hello", "-", stdin="模型éé")
    assert server.wait_for_log(r"hello: 29 prompt tokens")  # a token a byte, and 19 of the template


def test_piped_text_in_another_encoding_is_named(run, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii:strict")
    assert "The input is not ascii text" in run("chat", "hello", "-", stdin="模型").stderr


def test_ps_and_stop(run):
    run("chat", "hello", "Hello")
    (row,) = [line for line in run("ps").stdout.splitlines() if line.startswith("hello")]
    assert all(part in row for part in ("100% CPU", "4096", "min from now"))
    assert run("stop", "hi").stdout == "Unloaded hello.\n"
    assert "hello" not in run("ps").stdout
    assert run("stop", "hi").stdout == "hello is not loaded.\n"
    assert "known models" in run("stop", "nobody").stderr


def test_a_missing_key_is_explained(run, monkeypatch):
    monkeypatch.delenv("LLAMASERVE_API_KEY")
    assert "LLAMASERVE_API_KEY" in run("ps").stderr


def test_with_no_server_chat_starts_its_own_and_ps_says_so(no_server, tmp_path):
    chatml("Alone.").write(tmp_path / "own.gguf")
    result = llamaserve("chat", tmp_path / "own.gguf", "Hello")
    assert (result.returncode, result.stdout) == (0, "Alone.\n")
    result = llamaserve("ps")
    assert result.returncode == 1
    assert "llamaserve serve" in result.stderr
