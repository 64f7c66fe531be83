"""Requests in the shapes of Claude Code, Codex and opencode, on a hybrid model whose tokens are single characters."""

import json
import os
import random
import re

import httpx
import pytest

from tests.support.agents import tool_user
from tests.support.random_models import write_random_model
from tests.support.scripts import AGENT
from tests.support.server import llamaserve, serve, wait_until, write_catalog

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {}}


def prose(seed, length):
    words = random.Random(seed).choices(["red", "green", "blue", "tea", "salt", "map.\n"], k=length)
    return " ".join(words)[:length]


def tools(seed, count, length):
    return [{"name": f"tool{n}", "description": prose(f"{seed}{n}", length // count - 130)} for n in range(count)]


def claude(folder, seed):
    """Its folder is halfway through the system text, and a long system message follows the user's."""
    system = f"{prose(seed, 800)}\n{folder}\n{prose(seed + 'b', 720)}"
    turns = [{"role": "user", "content": "Fix the typo."}, {"role": "system", "content": folder + prose(seed, 2350)}]
    listed = [tool | {"input_schema": SCHEMA} for tool in tools(seed, 12, 8150)]
    return "/v1/messages", {"system": system, "messages": turns, "tools": listed, "max_tokens": 1}


def codex(folder, seed):
    """Its folder ends the second developer message."""
    texts = [
        ("developer", prose(seed, 4300)),
        ("developer", prose(seed + "b", 800) + folder),
        ("user", folder + prose(seed, 200)),
    ]
    listed = [tool | {"type": "function", "parameters": SCHEMA} for tool in tools(seed, 7, 3700)]
    turns = [{"role": role, "content": text} for role, text in [*texts, ("user", "Fix the typo.")]]
    return "/v1/responses", {"input": turns, "tools": listed, "max_output_tokens": 1, "store": False}


def opencode(folder, seed):
    """Its folder is in the last tenth of the system text."""
    turns = [
        {"role": "system", "content": prose(seed, 2100) + folder + prose(seed + "b", 180)},
        {"role": "user", "content": "Fix it."},
    ]
    listed = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in tools(seed, 10, 5100)]
    return "/v1/chat/completions", {"messages": turns, "tools": listed, "max_tokens": 1}


def send(server, path, body, model="hybrid"):
    """Returns the share of the prompt that was cached, and the reply's warnings by code."""
    reply = httpx.post(server.url + path, json=body | {"model": model}, timeout=120).raise_for_status().json()
    usage = reply["usage"]
    if path == "/v1/messages":
        cached, total = usage["cache_read_input_tokens"], usage["input_tokens"] + usage["cache_read_input_tokens"]
    else:
        kind = "input" if path == "/v1/responses" else "prompt"
        cached, total = usage[f"{kind}_tokens_details"]["cached_tokens"], usage[f"{kind}_tokens"]
    return cached / total, {warning["code"]: warning["message"] for warning in reply.get("warnings", ())}


def unload(server, model="hybrid"):
    httpx.post(f"{server.url}/api/generate", json={"model": model, "keep_alive": 0}, timeout=120).raise_for_status()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "agent.jinja").write_text(AGENT.replace("OPENED", ""))
    hybrid = {"path": write_random_model(folder / "hybrid.gguf", "qwen35", 65536), "template": folder / "agent.jinja"}
    return {"hybrid": hybrid, "thinker": tool_user("f", {}, result="42", answer=["Done."], thought="My plan")}


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    with serve(tmp_path_factory.mktemp("server"), models) as server:
        yield server


@pytest.mark.parametrize("shape", [claude, codex, opencode])
def test_a_second_folder_is_mostly_cached_after_work_in_the_first_and_an_unload_loses_nothing(server, shape):
    path, first = shape("/home/ann/shop", shape.__name__)
    field = "input" if shape is codex else "messages"
    for conversation in range(5):
        history = [*first[field], {"role": "user", "content": f"Task {conversation}"}]
        for turn in range(4):
            history += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": prose(turn, 40)}]
            send(server, path, first | {field: history})
    second = shape("/srv/blog", shape.__name__)
    assert send(server, *second)[0] >= 0.7
    unload(server)
    assert send(server, *second)[0] >= 0.99
    assert send(server, *shape("/opt/third", shape.__name__))[0] >= 0.7


def test_a_prompt_that_is_read_again_says_why_in_the_reply_and_the_log(server):
    path, body = opencode("/home", "again")
    assert "prompt_read_again" not in send(server, path, body)[1]
    body["tools"][1]["function"]["description"] += " secret"
    assert "The first difference is in tool 2, at line" in send(server, path, body)[1]["prompt_read_again"]
    assert "secret" not in server.wait_for_log(r"\[prompt_read_again\].* tool 2.*")[0]


@pytest.mark.skipif(os.name == "nt", reason="it holds a prefill by suspending its worker, which Wine does not do")
def test_a_client_that_leaves_and_comes_back_goes_on_from_what_was_read_and_ps_shows_it(tmp_path, models):
    body = {"model": "hybrid", "messages": [{"role": "user", "content": prose("long", 28_000)}], "max_tokens": 1}
    with serve(tmp_path, models) as server:
        watched = body | {"stream": True, "return_progress": True}
        with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=watched, timeout=120) as stream:
            chunks = (json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if line)
            read = next(n for chunk in chunks if (n := chunk.get("prompt_progress", {}).get("processed", 0)) > 1000)
            (worker,) = server.workers()
            worker.suspend()
            listed = llamaserve("ps", "--port", server.url.rpartition(":")[2]).stdout
        worker.resume()
        assert re.search(r"reading, \d+ of 28\d+ tokens \(0 cached\), about \d+ (s|min) left", listed)
        wait_until(lambda: not httpx.get(f"{server.url}/api/ps").json()["models"][0]["running"])
        assert send(server, "/v1/chat/completions", body)[0] >= read / 29_000


def test_omitted_reasoning_is_in_the_prompt_after_the_call(server):
    def ask(route, *history):
        messages = [{"role": "user", "content": "Go"}, *history]
        body = {"model": "thinker", "messages": messages, "tools": [{"name": "f"}], "thinking": thinking}
        return httpx.post(f"{server.url}/v1/messages{route}", json=body, timeout=120).raise_for_status().json()

    thinking = {"type": "adaptive", "display": "omitted"}
    (call,) = ask("")["content"]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": "42"}]}

    def tokens(*blocks):
        return ask("/count_tokens", {"role": "assistant", "content": blocks}, result)["input_tokens"]

    unknown = call | {"id": "call_of_another_server"}
    assert tokens(call) == tokens({"type": "thinking", "thinking": "My plan"}, unknown) > tokens(unknown)


def test_a_hosted_tool_is_named_in_each_reply_and_logged_once_a_conversation(server):
    opening = [{"role": "user", "content": "Search"}]
    listed = [{"type": "function", "name": "f"}, {"type": "web_search"}]
    for history in opening, [*opening, {"role": "assistant", "content": "No."}, *opening], opening:
        _, warnings = send(server, "/v1/responses", {"input": history, "tools": listed}, "thinker")
        assert warnings["ignored_field"].startswith("`tools[1]` was not applied: this server has no `web_search` tool")
    server.wait_for_log(r"(?s)(web_search.*){2}")
    lines = [line for line in server.log().splitlines() if "thinker: " in line][-3:]
    assert ["web_search" in line for line in lines] == [True, False, True]


def test_the_cache_hits_under_another_context_and_a_killed_server_leaves_none_of_it(tmp_path, models):
    with serve(tmp_path, models) as server:
        request = opencode("/home", "kept")
        send(server, *request)
        write_catalog(tmp_path, {"hybrid": models["hybrid"] | {"context": 20_000}})
        assert send(server, *request)[0] >= 0.99
        write_catalog(tmp_path, {"hybrid": models["hybrid"] | {"rope": {"base": 500}}})
        assert send(server, *request)[0] == 0
        unload(server)
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".json"] == []
