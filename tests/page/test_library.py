"""The model library, against a stand-in hub."""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect
from starlette.testclient import TestClient

from llamaserve import Settings, create_app
from llamaserve.core.machine.gpus import Gpu
from llamaserve.registry.planning.hardware import Ram
from tests.support.browser import button, chat, open_tab, picker, press, profile, prompt, reload, send, tab_to, texts
from tests.support.hub import stand_in_hub
from tests.support.projectors import write_seeing_model
from tests.support.scripts import agent, chatml
from tests.support.server import llamaserve, serve, write_catalog

NAMES = "listed", "awaited", "new", "dropped", "shared", "found"
MARKUP = "<img src=x onerror=pwned=1>"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    chatml("Pulled.").write(folder / "m.gguf")
    # The Hub's client reports progress only for each 10 MiB, so half of the file must be that long.
    data = (folder / "m.gguf").read_bytes().ljust(20 * 2**20, b"\0")
    with pytest.MonkeyPatch.context() as patch, stand_in_hub(folder, patch) as hub:
        hub.repos = {f"owner/{name}": {"m-Q4_0.gguf": data} for name in NAMES}
        hub.facts["owner/found"] = {"downloads": 1234}
        yield hub


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("library")
    (folder / "broken.gguf").write_bytes(b"no model")
    models = {
        "own": {"path": chatml("Mine."), "context": 512, "system": MARKUP, "description": MARKUP},
        "thinker": agent("<think>", "Hm", "</think>", "Four."),
        "seer": write_seeing_model(folder / "seeing", "gemma3"),
        "broken": folder / "broken.gguf",
        "missing": folder / "missing.gguf",
        **{name: {"hf": f"owner/{name}"} for name in ("listed", "awaited")},
        **{name: {"hf": "owner/shared"} for name in ("plain", "preset")},
    }
    with serve(folder, models) as server:
        yield server


@pytest.fixture
def stalling(hub):
    with hub.stalling(10 * 2**20) as go_on:  # half of each file
        yield go_on


def row(page, name):
    if page.locator("#library").is_hidden():
        button(page, "Models").click()
    found = page.get_by_role("listitem", name=name, exact=True)
    found.scroll_into_view_if_needed()
    return found


def add(page, address):
    page.get_by_label("Add from Hugging Face").fill(address)
    page.keyboard.press("Enter")


def test_each_model_has_its_size_abilities_state_and_fit(page):
    own = row(page, "own")
    expect(own.locator(".summary")).to_have_text(re.compile(r"^\d+ [KM]iB · \S+ parameters · .*chats$"))
    expect(own.locator(".description")).to_have_text(MARKUP)
    expect(own.locator(".fit")).to_have_text(re.compile("Fits .* context of 512 tokens"))
    expect(row(page, "thinker").locator(".summary")).to_contain_text("chats, thinks")
    expect(row(page, "seer").locator(".summary")).to_contain_text("sees pictures")
    expect(row(page, "awaited").locator(".summary")).to_have_text("20 MiB to download · owner/awaited")
    expect(row(page, "awaited").locator(".fit")).to_contain_text("Should fit")
    expect(page.locator("#engine")).to_contain_text(re.compile(r"llama-cpp-python 0\.\d+.*RAM: .* free of"))


@pytest.mark.parametrize(("name", "cause"), [("broken", "GGUF"), ("missing", "is missing")])
def test_a_model_that_cannot_run_says_why(page, name, cause):
    expect(row(page, name).locator(".fit.bad")).to_contain_text(cause)
    expect(button(row(page, name), "Download")).to_be_hidden()


def test_the_details_are_those_of_show_and_stay_text(page, server):
    shown = json.loads(llamaserve("show", "own", "--json", "--catalog", server.catalog).stdout)
    own = row(page, "own")
    own.get_by_text("Memory and settings").click()
    for name in ("context", "system", "sampling.top_k"):
        cells = own.get_by_role("row").filter(has=page.get_by_role("cell", name=name, exact=True)).get_by_role("cell")
        expect(cells).to_have_text([name, *map(str, shown["settings"][name].values())])
    expect(own.get_by_role("cell", name="<|im_end|>")).to_be_visible()
    expect(own.locator(".bar [data-part=weights]").first).to_be_visible()
    assert own.locator("img").count() == 0
    memories = httpx.get(f"{server.url}/page/model?name=own", timeout=120).json()["memories"]
    assert sum(sum(memory["parts"].values()) for memory in memories) == sum(shown["memory"].values())


def test_the_keyboard_alone_loads_unloads_and_chats(page, server):
    tab_to(page, "Models", "Shift+Tab")
    press(page, "Enter")
    thinker = row(page, "thinker")
    tab_to(page, "Load")
    tab_to(page, "Load")
    press(page, "Enter")
    expect(thinker.locator(".state")).to_have_text("loaded")
    assert server.workers()
    expect(button(thinker, "Unload")).to_be_focused()
    page.keyboard.press("Enter")
    expect(thinker.locator(".state")).to_have_text("on disk")
    server.wait_for_log("Unloading thinker on request")
    expect(button(thinker, "Delete")).to_be_hidden()  # it is the user's own file
    press(page, "Tab", "Enter")
    expect(picker(page)).to_have_value("thinker")
    expect(prompt(page)).to_be_focused()


def test_a_download_shows_its_progress_is_cancelled_goes_on_and_is_deleted(page, server, hub, stalling):
    listed = row(page, "listed")
    button(listed, "Download").dblclick()
    expect(listed.locator(".state")).to_have_text("downloading 50%, 10 MiB of 20 MiB")
    expect(listed.get_by_role("progressbar")).to_have_js_property("value", 0.5)
    button(listed, "Cancel").click()
    expect(listed.locator(".state")).to_have_text("unfinished, 10 MiB so far")
    expect(listed.get_by_role("button")).to_have_text(["Resume", "Delete"])
    expect(listed.locator(".error")).to_be_empty()
    server.wait_for_log("download of listed was stopped")

    stalling()
    button(listed, "Resume").click()
    expect(listed.locator(".fit")).to_contain_text("Fits")
    assert hub.downloads == [("m-Q4_0.gguf", 0), ("m-Q4_0.gguf", 10 * 2**20)]
    button(listed, "Delete").click()
    expect(listed.locator(".state")).to_have_text("not downloaded")
    expect(listed.locator("details")).to_be_hidden()


def test_files_that_another_entry_uses_take_a_second_button_to_delete(page):
    plain = row(page, "plain")
    button(plain, "Download").click()
    button(plain, "Delete").click()
    expect(plain.locator(".error")).to_contain_text("preset (`hf`)")
    expect(plain.locator(".state")).to_have_text("on disk")
    button(plain, "Remove for all").click()
    expect(plain.locator(".state")).to_have_text("not downloaded")
    expect(plain.locator(".error")).to_be_empty()


def test_the_download_that_a_chat_waits_for_is_shown_and_can_be_cancelled(page, stalling):
    send(page, "Hi", "awaited")
    expect(page.locator("#model-state")).to_have_text("downloading 50%")
    button(row(page, "awaited"), "Cancel").click()
    button(row(page, "awaited"), "Delete").click()
    expect(row(page, "awaited").locator(".state")).to_have_text("not downloaded")
    page.keyboard.press("Escape")
    expect(page.locator("article .error")).to_contain_text("was stopped")
    expect(texts(page).first).to_have_text("Hi")


def test_a_repo_is_added_by_its_address_and_answers(page):
    row(page, "own")
    add(page, "https://huggingface.co/owner/new/blob/main/m-Q4_0.gguf")
    new = row(page, "owner/new:m-Q4_0.gguf")
    button(new, "Chat").click()
    expect(chat(page, "Hi").locator(".content")).to_have_text("Pulled.")
    button(row(page, "owner/new:m-Q4_0.gguf"), "Delete").click()
    expect(new).to_have_count(0)


@pytest.mark.parametrize("action", ["Delete", "Resume"])
def test_a_cancelled_repo_keeps_a_row_until_it_is_deleted_or_resumed(page, hub, stalling, action):
    row(page, "own")
    add(page, "owner/dropped")
    expect(row(page, "owner/dropped").locator(".state")).to_contain_text("50%")
    button(row(page, "owner/dropped"), "Cancel").dblclick()
    expect(row(page, "owner/dropped").get_by_role("button")).to_have_text(["Resume", "Delete"])
    expect(page.locator("#add-problem")).to_be_empty()
    blobs = Path(os.environ["HF_HUB_CACHE"]) / "models--owner--dropped/blobs"
    assert [file.stat().st_size for file in blobs.iterdir()] == [10 * 2**20]

    stalling()
    dropped = row(reload(page), "owner/dropped")
    expect(dropped.locator(".state")).to_have_text("unfinished, 10 MiB so far")
    button(dropped, action).click()
    if action == "Resume":
        expect(dropped.locator(".state")).to_have_text("on disk")
        assert hub.downloads == [("m-Q4_0.gguf", 0), ("m-Q4_0.gguf", 10 * 2**20)]
        button(row(page, "owner/dropped"), "Delete").click()
    expect(dropped).to_have_count(0)
    assert not blobs.exists()


def find(page, words):
    row(page, "own")
    if page.get_by_label("Words of its name").is_hidden():
        page.get_by_text("Find a model").click()
    page.get_by_label("Words of its name").fill(words)
    page.keyboard.press("Enter")
    return page.get_by_role("list", name="Found models").get_by_role("listitem")


def test_our_picks_have_a_size_a_context_a_fit_and_an_estimated_speed(page):
    picks = find(page, "")
    expect(picks.locator(".state")).to_have_text(["for chat", "for coding", "for pictures", "for search"])
    search = picks.last
    expect(search.locator(".description")).to_contain_text("Embeddings")
    expect(search.locator(".summary")).to_contain_text("MiB to download")
    expect(search.locator(".fit")).to_contain_text(re.compile(r"Should fit .* context of [\d,]+ tokens"))
    expect(search.locator(".caveats")).to_contain_text(re.compile(r"Estimate: it reads about [\d,.]+ tokens a second"))


def test_a_found_repo_is_downloaded_and_answers(page):
    found = find(page, "owner found")
    expect(found.locator("h3")).to_have_text(["owner/found:Q4_0"])
    button(found, "Download").dblclick()
    expect(found.locator(".state")).to_have_text("1,234 downloads a month · on disk")
    expect(button(found, "Download")).to_be_hidden()
    button(row(page, "owner/found:Q4_0"), "Chat").click()
    expect(chat(page, "Hi").locator(".content")).to_have_text("Pulled.")


def test_a_search_says_why_it_has_no_match_and_keeps_words_as_text(page, hub, monkeypatch):
    found = find(page, MARKUP)
    expect(page.locator("#model-search > .hint")).to_contain_text(f"No GGUF repo on the Hub matches “{MARKUP}”")
    monkeypatch.setattr(hub, "allowance", 0)
    find(page, "owner")
    expect(page.locator("#model-search > .warning")).to_contain_text(re.compile("rate limit.*our picks instead"))
    expect(found).to_have_count(4)
    assert page.locator("#library img").count() == 0


def test_text_from_the_hub_stays_text(page, hub, monkeypatch):
    monkeypatch.setitem(hub.repos, "owner/markup", {f"{MARKUP}.gguf": hub.repos["owner/new"]["m-Q4_0.gguf"]})
    expect(find(page, "markup").locator("h3")).to_have_text([f"owner/markup:{quote(MARKUP)}.gguf"])
    assert page.locator("#library img").count() == 0


def test_without_the_key_the_library_says_so_and_stops_asking(browser, tmp_path):
    with serve(tmp_path, {"m": chatml("Hi")}, "--api-key", "secret") as server, profile(browser, server.url) as context:
        page = context.new_page()
        page.clock.install()
        page.goto("/")
        key, asked = page.locator("#key"), []
        expect(key).to_be_visible()
        page.keyboard.press("Escape")
        page.on("request", lambda request: asked.append(request.url))
        button(page, "Models").click()
        notice = page.locator("#library-outage:not(:empty)")
        expect(notice.or_(page.locator("#key[open]"))).to_be_visible()
        if key.is_visible():
            page.keyboard.press("Escape")
        expect(notice).to_contain_text("needs its API key")
        asked.clear()
        page.clock.run_for(10_000)
        page.evaluate("fetch('health')")  # any request that the timers made comes before this one
        assert asked == [f"{server.url}/health"]
        expect(key).to_be_hidden()


@pytest.mark.parametrize(
    ("address", "problem"),
    [
        ("llama3.2:3b", "llamaserve search llama 3.2 3b"),
        ("llama3", "expected owner/repo"),
        ("owner/unknown", "no repo owner/unknown"),
        ("owner/new:Q9", "It has: Q4_0"),
    ],
)
def test_a_wrong_repo_says_why_and_keeps_what_was_typed(page, address, problem):
    row(page, "own")
    add(page, address)
    expect(page.locator("#add-problem")).to_contain_text(problem)
    expect(page.get_by_label("Add from Hugging Face")).to_have_value(address)
    expect(page.get_by_role("listitem", name=address)).to_have_count(0)


def test_a_model_that_the_hub_does_not_describe_has_no_size(tmp_path, hub):
    with TestClient(
        create_app(Settings(catalog=write_catalog(tmp_path, {"m": {"hf": "a/b"}}))), "http://localhost"
    ) as http:
        about = http.get("/page/model?name=m").json()
    assert "size" not in about and "no repo a/b" in about["notes"][0]


def test_a_model_that_does_not_fit_says_so_and_keeps_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr("llamaserve.registry.planning.hardware.measure_ram", lambda: Ram(2**29, 2**30))
    catalog = write_catalog(tmp_path, {"m": {"path": chatml("Big.", context=2**22), "context": 2**22, "gpu_layers": 0}})
    with TestClient(create_app(Settings(catalog=catalog)), "http://localhost") as http:
        about = http.get("/page/model?name=m").json()
    assert about["fit"]["level"] == "bad" and "does not fit" in about["fit"]["text"]
    assert about["size"] > 0


def test_an_unused_gpu_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("llamaserve.page.library.find_gpus", lambda: (Gpu("RTX 3060", "NVIDIA", "cuda"),))
    monkeypatch.setattr("llamaserve.page.library.find_devices", list)
    with TestClient(create_app(Settings(catalog=write_catalog(tmp_path, {}))), "http://localhost") as http:
        assert re.search("RTX 3060 is not used.*engine install", http.get("/page/machine").json()["warning"])


@pytest.mark.parametrize(("settings", "status"), [({"no_auth": True}, 403), ({"api_key": "key"}, 200)])
def test_beyond_loopback_the_library_needs_a_key(tmp_path, hub, settings, status):
    app = create_app(Settings(catalog=write_catalog(tmp_path, {"m": {"hf": "a/b"}}), host="0.0.0.0", **settings))
    with TestClient(app) as http:
        for path in (
            "/page/machine",
            "/page/model?name=m",
            "/page/repo?address=a/b",
            "/page/search",
            "/page/unfinished",
        ):
            assert http.get(path, headers={"x-api-key": "key"}).status_code == status
            assert http.get(path).status_code in (401, 403)


def test_a_server_that_manages_no_models_says_so_and_offers_only_chat(browser, server):
    refusal = {"error": {"message": "Start it with --api-key."}}
    with profile(browser, server.url) as context:
        context.route(re.compile(r"/page/(machine$|model\?)"), lambda route: route.fulfill(status=403, json=refusal))
        page = open_tab(context)
        own = row(page, "own")
        expect(page.locator("#engine")).to_have_text("Start it with --api-key.")
        expect(own.get_by_role("button")).to_have_text(["Chat"])
        expect(page.get_by_label("Add from Hugging Face")).to_be_hidden()
