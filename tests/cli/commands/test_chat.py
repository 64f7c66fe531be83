import socket
import subprocess
import sys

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


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["Sum", "up:"], "one\n/bye\n", "one\n/bye\n\nSum up:"),
        ([], "one\ntwo\nthree\nfour\nfive", "one\ntwo\nthree\nfour\nfive"),
        (["before", "-", "after"], "the whole of the input", "before the whole of the input after"),
        (["alone"], "", "alone"),
    ],
)
def test_run_makes_one_message_of_the_input_and_the_prompt(run, arguments, stdin, message):
    result = run("run", "hello", "--verbose", *arguments, stdin=stdin)
    assert result.stdout.count("there.") == 1
    assert f"Prompt: {19 + len(message)} tokens" in result.stderr


def test_run_with_nothing_to_say_only_loads(run):
    result = run("run", "hello", "")
    assert (result.returncode, result.stdout) == (0, "")


def test_chat_says_when_it_leaves_piped_input_unread(run, tmp_path):
    result = run("chat", "hello", "Hello", "--verbose", stdin="unread")
    assert "Prompt: 24 tokens" in result.stderr
    assert "piped input was not read" in result.stderr
    assert "not read" not in run("chat", "hello", "Hello").stderr
    (tmp_path / "lines").write_text("for the shell's next command")
    with (tmp_path / "lines").open() as lines:
        command = [sys.executable, "-m", "llamaserve", "chat", "hello", "Hello"]
        assert b"not read" in subprocess.run(command, stdin=lines, capture_output=True).stderr
        assert lines.read() == "for the shell's next command"


def test_piped_lines_may_hold_commands_and_other_slashes_are_text(run):
    assert run("chat", "hello", stdin="/set max_tokens 1\n/shrug\n").stdout == "Hi\n"


@pytest.mark.parametrize("command", ["chat", "run"])
def test_flags_apply_although_a_server_is_running(run, server, monkeypatch, command):
    monkeypatch.setenv("LLAMASERVE_CATALOG", str(server.catalog))
    result = run(command, "hi", "Hello", "--set", "max_tokens=1", "-ngl", "0")
    assert result.stdout == "Hi\n"
    assert "its own copy" in result.stderr
    assert "256 tokens" in run(command, "hi", "long " * 60, "-c", "256").stderr


def test_flags_apply_to_the_default_model(run, server):
    assert run("chat", "--catalog", server.catalog, "--set", "stop= ", stdin="Hello").stdout == "Hi\n"
