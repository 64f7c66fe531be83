import socket
import subprocess
import sys

import pytest

from tests.support.pdfs import pdf_of
from tests.support.scripts import agent, chatml
from tests.support.server import llamaserve, serve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "hello": {"path": chatml("Hi", " \x1b[2J[bold]there."), "aliases": ["hi"], "idle_unload": "10m"},
        "table": chatml("a,b\r\n", "模,\u202e\n"),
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


def in_bytes(*arguments, stdin=b""):
    return subprocess.run([sys.executable, "-m", "llamaserve", *arguments], input=stdin, capture_output=True)


@pytest.mark.usefixtures("run")
def test_redirected_output_is_the_answer_alone_and_exact(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert in_bytes("chat", "hi", "Hello").stdout == b"Hi \x1b[2J[bold]there.\n"
    assert in_bytes("run", "table", "Hello").stdout == "a,b\r\n模,\u202e\n".encode()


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


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_any_unicode_input_reads_like_utf8(encoding):
    for command in (["run", "hello"], ["chat", "hello"]):
        result = in_bytes(*command, "--verbose", stdin="A 模型é\r\n".encode(encoding))
        assert b"Prompt: 29 tokens" in result.stderr


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("command", [["run", "hello"], ["chat", "hello"], ["chat", "hello", "-"]])
@pytest.mark.parametrize("data", ["£5 café".encode("cp1252"), "模 a".encode("utf-16-be")])
def test_other_bytes_are_refused(command, data):
    result = in_bytes(*command, stdin=data)
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"is not Unicode text" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="arguments are always Unicode there")
def test_other_bytes_in_an_argument_are_refused(run):
    assert b"The prompt is not Unicode text" in in_bytes("run", "hello", b"caf\xe9").stderr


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


@pytest.mark.usefixtures("no_server")
def test_a_private_server_logs_to_standard_error_at_the_debug_level(server, monkeypatch):
    monkeypatch.setenv("LLAMASERVE_LOG_LEVEL", "debug")
    result = llamaserve("run", "hello", "Hello", "--catalog", server.catalog)
    assert result.stdout == "Hi \x1b[2J[bold]there.\n"
    assert " DEBUG " in result.stderr


def test_files_go_with_the_first_message_in_the_encoding_named(run, server, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf_of("Soup"))
    (tmp_path / "b.csv").write_bytes("£5".encode("cp1252"))
    files = "--file", tmp_path / "a.pdf", "--file", tmp_path / "b.csv"
    refused = run("chat", "hello", "Sum", *files)
    assert refused.returncode and "'b.csv' is not Unicode text" in refused.stderr and "--encoding" in refused.stderr

    assert "there." in run("chat", "hello", "Sum", *files, "--encoding", "windows-1252").stdout
    text = 'File: "a.pdf"\n```\n[Page 1 of 1]\nSoup\n```\n\nFile: "b.csv"\n```\n£5\n```\n\nSum'
    server.wait_for_log(rf"hello: {19 + len(text.encode())} prompt tokens")  # a token a byte, in a frame of 19


def test_a_switch_says_which_way_it_was_turned(run):
    lines = "/set nohistory", "/set nothink", "/set think", "/set quiet", "/set system off"
    said = "Turned history off.", "Turned think off.", "Turned think on.", "Turned verbose off.", "Set system."
    assert "\n".join(said) in run("chat", stdin="\n".join(lines)).stderr


def test_a_file_attached_in_a_chat_is_saved_with_it(run, tmp_path):
    (tmp_path / "my list.txt").write_bytes("é".encode("cp850"))
    lines = f'/file "{tmp_path / "my list.txt"}" --encoding cp850', "One", "Two", f"/save {tmp_path / 'chat.json'}"
    assert "Attached my list.txt" in run("chat", stdin="\n".join(lines)).stderr
    (tmp_path / "my list.txt").unlink()
    result = run("chat", stdin=f"/load {tmp_path / 'chat.json'}\n/show messages\nThree")
    assert ">>> [my list.txt] One" in result.stderr and ">>> Two" in result.stderr and "there." in result.stdout


@pytest.mark.usefixtures("run")
def test_piped_input_may_have_a_named_encoding(server):
    assert in_bytes("run", "hello", "--encoding", "cp1252", stdin=b"\xa3" * 101).returncode == 0
    server.wait_for_log(f"hello: {19 + 202} prompt tokens")


@pytest.mark.parametrize(
    ("flag", "value", "cause"), [("--file", "no such.pdf", "can't be read"), ("--encoding", "zlib", "no encoding")]
)
def test_a_bad_file_or_encoding_is_refused(run, flag, value, cause):
    result = run("chat", "hello", "Hi", flag, value)
    assert result.returncode and cause in result.stderr and not result.stdout
