import json
import os
import re

import pytest

from tests.support.projectors import noise, write_seeing_model
from tests.support.pseudo_terminal import PROMPT_IS_UP, at_a_terminal
from tests.support.random_models import write_random_model
from tests.support.scripts import chatml
from tests.support.server import serve

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name == "nt", reason="Windows has no pseudo-terminals of this kind"),
]

PASTE = "\n".join(f"\tline {number} of 月, with /bye and some words to fill it" * (number != 7) for number in range(50))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("terminal")
    (folder / "broken.gguf").write_bytes(b"GGUF")
    endless = {"path": write_random_model(folder / "random.gguf", "llama", context=2**15), "loop_guard": False}
    models = {
        "hello": chatml("Hi", " there."),
        "other": chatml("Other."),
        "clearing": chatml("\x1b[2JGone"),
        "random": endless | {"sampling": {"temperature": 0}},
        "broken": folder / "broken.gguf",
        "seeing": {"path": write_seeing_model(folder / "seeing", "llama"), "max_tokens": 8},
    }
    with serve(folder, models) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server, monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMASERVE_PORT", server.url.rpartition(":")[2])
    monkeypatch.setenv("LLAMASERVE_CATALOG", str(server.catalog))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)


@pytest.fixture
def terminal():
    with at_a_terminal("run", "hello") as terminal:
        yield terminal


@pytest.fixture
def saved(terminal, tmp_path):
    def read():
        terminal.enter(f"/save {tmp_path / 'chat.json'}")
        return json.loads((tmp_path / "chat.json").read_bytes())

    return read


def contents(conversation):
    return [message["content"] for message in conversation["messages"]]


def test_a_paste_of_50_lines_is_one_message_whether_or_not_the_terminal_marks_it(terminal, saved, tmp_path):
    for paste in ("\x1b[200~" + PASTE.replace("\n", "\r") + "\x1b[201~", PASTE, PASTE.replace("\n", "\r\n")):
        assert terminal.enter(paste).count("Hi there.") == 1
        assert contents(saved()) == [PASTE, "Hi there."]
        terminal.enter("/clear")
        (tmp_path / "chat.json").unlink()


def test_several_lines_can_be_typed(terminal, saved):
    terminal.write('"""/one\r')
    terminal.read_until("...")
    terminal.enter('two"""')
    terminal.enter("three\x1b\rfour")
    assert contents(saved())[::2] == ["/one\ntwo", "three\nfour"]


def test_an_unknown_command_is_never_sent_but_a_path_or_a_comment_is(terminal, saved):
    assert "There is no command /hlep. Did you mean '/help'?" in terminal.enter("/hlep")
    assert "takes nothing after it" in terminal.enter("/clear the table")
    assert "/retry" in terminal.enter("/help")
    for message in ("/etc/hosts is what?", "/* a comment */"):
        terminal.enter(message)
    assert contents(saved())[::2] == ["/etc/hosts is what?", "/* a comment */"]


def test_tab_completes_commands_models_and_settings(terminal, saved):
    assert "Chatting with other." in terminal.enter("/mo\t ot\t")
    terminal.enter("/set temp\t 0.5")
    assert (saved()["model"], saved()["parameters"]) == ("other", {"temperature": 0.5})


def test_history_outlives_the_chat_in_a_private_file(terminal, tmp_path):
    for line in ("remember me", "/set nohistory", "a secret"):
        terminal.enter(line)
    terminal.write("\x04")
    assert terminal.process.wait(60) == 0
    with at_a_terminal("chat") as again:
        again.write("\x1b[A\x1b[A")
        again.read_until("remember me")
        assert "Hi there." in again.enter("")
    history = tmp_path / "cache" / "chat-history"
    assert history.stat().st_mode & 0o777 == 0o600
    assert "secret" not in history.read_text(encoding="utf-8")


def test_settings_reach_the_model_and_bad_ones_change_nothing(terminal, server):
    for line in ('/set system """Be\nbrief."""', "/set parameter num_predict 1", "/set verbose"):
        terminal.enter(line)
    assert "less than or equal to 1" in terminal.enter("/set top_p 7")
    assert "Did you mean 'temperature'?" in terminal.enter("/set temprature 1")
    printed = terminal.enter("one")
    assert "Hi\n" in printed
    assert re.search(r"Prompt: 41 tokens .* Reply: 1 token in [\d.]+ s\.", printed)
    shown = terminal.enter("/show")
    assert all(part in shown for part in ("hello: llama", "System: Be\\nbrief.", "max_tokens 1"))
    assert "top_p" not in shown
    terminal.enter("/set max_tokens default")
    assert "Hi there." in terminal.enter("two")


def test_retry_replaces_the_last_answer_and_a_failed_switch_keeps_the_model(terminal, saved):
    assert "nothing to retry" in terminal.enter("/retry")
    terminal.enter("one")
    assert "* hello\n  other" in terminal.enter("/model")
    assert "does not exist" in terminal.enter("/model nobody")
    assert "error: " in terminal.enter("/model broken")
    assert saved()["model"] == "hello"
    terminal.enter("/model other")
    terminal.enter("/retry")
    assert contents(saved()) == ["one", "Other."]


def test_a_message_that_was_too_long_can_be_retried_with_more_context(terminal, saved):
    assert "its own copy" in terminal.enter("/set parameter num_ctx 256")
    assert "/set context SIZE" in terminal.enter("long " * 60)
    terminal.enter("/set context 1k")
    assert "Hi there." in terminal.enter("/retry")
    assert "a context of 1024 tokens" in terminal.enter("/show info")


def test_a_saved_conversation_goes_on_in_a_later_chat(terminal, saved):
    for line in ("/model other", "/set system Be brief.", "/set seed 7", "one", "/save trip"):
        terminal.enter(line)
    before = saved()
    with at_a_terminal("run", "hello") as later:
        assert "exists" in later.enter("/save trip")
        assert "Did you mean 'trip'?" in later.enter("/load trpi")
        assert "Chatting with other." in later.enter("/load tr\t")
        later.enter("two")
        assert "Saved 4 messages" in later.enter("/save trip")
    terminal.enter("/load trip")
    assert contents(before) == ["one", "Other."]
    assert "Be brief." in terminal.enter("/show system")
    assert "seed 7" in terminal.enter("/show parameters")
    assert ">>> one\nOther.\n>>> two\nOther." in terminal.enter("/show messages")


def test_ctrl_c_ends_a_reply_and_keeps_the_chat(terminal, server):
    terminal.enter("/model random")
    terminal.write("go\r")
    terminal.read_until("\x1b[?2004l")
    terminal.read_until("e")
    terminal.write("\x03")
    terminal.read_until(PROMPT_IS_UP)
    terminal.write("half a thought\x03")
    assert "Use /bye" in terminal.read_until(PROMPT_IS_UP)
    terminal.write("/bye\r")
    assert terminal.process.wait(60) == 0


def test_a_pictures_path_is_sent_even_at_the_start_of_a_line(terminal, saved, tmp_path):
    noise(1).save(tmp_path / "cat.png")
    terminal.enter("/model seeing")
    assert "Added the picture" in terminal.enter(f"{tmp_path / 'cat.png'} What?")
    assert [part["type"] for part in contents(saved())[0]] == ["image_url", "text"]


def test_two_terminals_do_not_save_over_each_other(terminal, saved, tmp_path):
    terminal.enter("one")
    saved()
    with at_a_terminal("run", "hello") as second:
        for line in (f"/load {tmp_path / 'chat.json'}", "from the second", f"/save {tmp_path / 'chat.json'}"):
            second.enter(line)
    terminal.enter("from the first")
    assert "changed by another chat" in terminal.enter(f"/save {tmp_path / 'chat.json'}")
    assert contents(saved())[::2] == ["one", "from the second"]
    assert "Saved 4 messages" in terminal.enter("/save mine")


def test_control_codes_in_a_reply_are_spelled_out_on_a_terminal(terminal):
    terminal.enter("/model clearing")
    assert "\\x1b[2JGone" in terminal.enter("Hi")
