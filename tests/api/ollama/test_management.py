"""Ollama's own client manages models, against a stand-in hub."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import ollama
import psutil
import pytest
from starlette.testclient import TestClient

from llamaserve import Settings, create_app
from tests.support.hub import stand_in_hub
from tests.support.scripts import chatml
from tests.support.server import llamaserve, serve, wait_until, write_catalog

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    chatml("Pulled.").write(folder / "m.gguf")
    with pytest.MonkeyPatch.context() as patch, stand_in_hub(folder, patch) as hub:
        for name in ("listed", "new", "left", "stopped", "killed", "shared"):
            hub.repos[f"owner/{name}"] = {"m-Q4_0.gguf": (folder / "m.gguf").read_bytes()}
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    models = {"own": chatml("Mine.", context=65536), "fixed": {"path": chatml("Fixed."), "context": 512}}
    models |= {name: {"hf": f"owner/{name}"} for name in ("listed", "stopped", "killed")}
    models |= {name: {"hf": "owner/shared"} for name in ("plain", "preset")}
    with serve(tmp_path_factory.mktemp("management"), models) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url)


@pytest.fixture
def stalling(hub):
    with hub.stalling(1000) as go_on:
        yield go_on


def loaded(client):
    return {model.model: model for model in client.ps().models}


def downloaders(server):
    """Returns the server's child processes, without its workers and the process that renders templates."""
    found = set()
    for child in set(psutil.Process(server.process.pid).children()) - server.workers():
        with suppress(psutil.Error):  # it has just gone
            if "jinja_process" not in " ".join(child.cmdline()):
                found.add(child)
    return found


def test_list_pull_chat_and_delete(client, hub):
    *progress, last = client.pull("hf.co/owner/new:Q4_0", stream=True)
    size = len(hub.repos["owner/new"]["m-Q4_0.gguf"])
    assert (progress[0].status, progress[-1].completed, progress[-1].total, last.status) == (
        "pulling manifest",
        size,
        size,
        "success",
    )
    assert "owner/new:Q4_0" in [model.model for model in client.list().models]
    assert (
        client.chat("hf.co/owner/new:Q4_0", HI, keep_alive="5m", options={"num_ctx": 2048}).message.content == "Pulled."
    )
    assert client.delete("hf.co/owner/new:Q4_0").status == "success"
    assert "owner/new:Q4_0" not in [model.model for model in client.list().models] and not loaded(client)


@pytest.mark.slow
def test_files_that_another_entry_uses_are_deleted_only_by_force(client, server):
    assert client.chat("preset", HI).message.content == "Pulled."
    with pytest.raises(ollama.ResponseError, match=r'preset \(`hf`\).*"force": true.*400'):
        client.delete("plain")
    assert "preset" in loaded(client)
    forced = httpx.request("DELETE", f"{server.url}/api/delete", json={"model": "plain", "force": True}, timeout=60)
    assert forced.json() == {"status": "success"} and "preset" not in loaded(client)
    with pytest.raises(ollama.ResponseError, match="not downloaded"):
        client.delete("preset")


@pytest.mark.slow
def test_callers_share_one_download_and_a_listed_model_stays_listed(client, hub, stalling):
    with ThreadPoolExecutor() as pool:
        pulls, chat = [pool.submit(client.pull, "listed") for _ in range(2)], pool.submit(client.chat, "listed", HI)
        wait_until(lambda: hub.downloads)
        stalling()
    assert ([pull.result().status for pull in pulls], chat.result().message.content) == (["success"] * 2, "Pulled.")
    assert len(hub.downloads) == 1
    client.delete("listed")
    with pytest.raises(ollama.ResponseError, match=r"not downloaded.*404"):
        client.delete("listed")


def test_a_pull_that_its_caller_leaves_is_stopped(server, hub, stalling):
    with httpx.stream("POST", f"{server.url}/api/pull", json={"model": "hf.co/owner/left"}, timeout=60):
        wait_until(lambda: hub.downloads)
    server.wait_for_log("download of owner/left was stopped, since nobody waits")
    wait_until(lambda: not downloaders(server))


def test_stopping_a_model_stops_its_download(server, client, hub, stalling):
    with ThreadPoolExecutor() as pool:
        chat = pool.submit(client.chat, "stopped", HI)
        wait_until(lambda: hub.downloads)
        assert "Stopped the download" in llamaserve("stop", "stopped", "--port", server.url.rpartition(":")[2]).stdout
    assert "was stopped, on request" in chat.exception().error
    wait_until(lambda: not downloaders(server))


@pytest.mark.slow
def test_a_killed_download_is_named_and_the_next_request_tries_again(server, client, hub, stalling):
    with ThreadPoolExecutor() as pool:
        chat = pool.submit(client.chat, "killed", HI)
        wait_until(lambda: hub.downloads)
        for process in downloaders(server):
            process.kill()
    assert chat.exception().error.startswith("The download ") and "context" not in chat.exception().error
    stalling()
    assert client.chat("killed", HI, keep_alive=0).message.content == "Pulled."


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda client: client.pull("llama3.2"), "hf.co/owner/repo"),
        (lambda client: list(client.pull("owner/new", stream=True)), "hf.co/owner/new"),
        (lambda client: client.pull("hf.co/owner/unknown"), "no repo owner/unknown"),
        (lambda client: client.create("x", from_="own", system="Arr"), "catalog --edit"),
        (lambda client: client.copy("own", "x"), "aliases"),
        (lambda client: client.push("own"), "hf upload"),
        (lambda client: client.delete("own"), "a file of your own"),
        (lambda client: client.chat("own", HI, keep_alive="soon"), "such as 90s"),
    ],
)
def test_what_is_not_done_here_says_what_to_do(client, call, fix):
    with pytest.raises(ollama.ResponseError, match=fix):
        call(client)


def test_keep_alive_is_honoured_and_the_log_says_why(server, client):
    client.chat("fixed", HI, keep_alive=-1)
    assert loaded(client)["fixed"].expires_at.year == 2999
    client.chat("fixed", HI, keep_alive="1s")
    server.wait_for_log(r"\d{4}-\d\d-\d\d .*Unloading fixed after 1 s unused \(a request's keep_alive\)")


@pytest.mark.slow
def test_num_ctx_reloads_a_model_on_auto_and_warns_only_when_it_cannot_be_met(server, client):
    def warnings(model, context):
        body = {"model": model, "messages": HI, "stream": False, "options": {"num_ctx": context}}
        return str(httpx.post(f"{server.url}/api/chat", json=body, timeout=120).json().get("warnings", ""))

    assert (warnings("own", 2048), loaded(client)["own"].context_length) == ("", 32768)
    assert (warnings("own", 40000), warnings("own", 2048), loaded(client)["own"].context_length) == ("", "", 40000)
    assert "65536 tokens, since it was trained on no more" in warnings("own", 10**6)
    assert "512 tokens, since `context` at" in warnings("fixed", 2048)


@pytest.mark.parametrize(("settings", "status"), [({"no_auth": True}, 403), ({"api_key": "key"}, 404)])
def test_beyond_loopback_models_are_managed_only_with_a_key(tmp_path, settings, status):
    app = create_app(Settings(catalog=write_catalog(tmp_path, {}), host="0.0.0.0", **settings))
    with TestClient(app, headers={"x-api-key": "key"}) as http:
        for method, path in ("POST", "/api/pull"), ("DELETE", "/api/delete"):
            assert http.request(method, path, json={"model": "unknown"}).status_code == status


@pytest.mark.parametrize("route", ["pull", "show"])
@pytest.mark.parametrize("body", [{"model": "", "name": "llama3"}, {"model": "llama3", "name": ""}])
def test_ollamas_own_program_sends_both_names_of_the_field(server, route, body):
    assert "'llama3'" in httpx.post(f"{server.url}/api/{route}", json=body, timeout=60).json()["error"]
