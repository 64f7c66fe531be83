"""Has the code in this clone write one sample of each stored format: `python -m tests.release.write_samples`.

The samples in the repository are those of d7f2af8. They are never written again, only joined by a later version's.
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.release import stored
from tests.release.interface import interface
from tests.release.sample_catalogs import sample_catalogs
from tests.release.stored import ROOT, SAMPLES
from tests.support.browser import chromium
from tests.support.checkpoints import llama_repo
from tests.support.hub import stand_in_hub
from tests.support.scripts import agent, chatml
from tests.support.server import serve

READ_RECORDS = """() => new Promise(done => {
    indexedDB.open("llamaserve").onsuccess = ({ target }) => {
        target.result.transaction("chats").objectStore("chats").getAll().onsuccess = (read) => done(read.target.result);
    };
})"""


def save(name, value):
    (SAMPLES / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_interface(folder, patch):
    (SAMPLES / "interface.txt").write_text("\n".join(interface()) + "\n")


def write_catalogs(folder, patch):
    for name, value in stored.write_catalog_files(folder).items():
        patch.setenv(name, value)
    (SAMPLES / "catalogs").mkdir()
    read = {}
    for name, data in sample_catalogs().items():
        (SAMPLES / "catalogs" / name).write_bytes(data)
        read[name] = stored.read_catalog(SAMPLES / "catalogs" / name, folder)
    save("catalogs.json", read)


def write_downloads(folder, patch):
    """One pulled GGUF and one converted model."""
    source = llama_repo().write(folder / "source")
    chatml("Pulled.").write(folder / "m.gguf")
    with stand_in_hub(folder, patch) as hub:
        patch.setenv("LLAMASERVE_CACHE_DIR", str(folder / "cache"))
        hub.repos["o/pulled"] = {"m-Q4_K_M.gguf": (folder / "m.gguf").read_bytes()}
        hub.repos["o/converted"] = {file.name: file.read_bytes() for file in source.iterdir()}
        for repo in hub.repos:
            stored.command("pull", repo)
    save("models.json", stored.portable(json.loads((folder / "cache" / "models.json").read_bytes()), folder))
    with tarfile.open(SAMPLES / "downloads.tar.xz", "w:xz") as archive:
        for path in (*folder.glob("hub/models--*"), folder / "cache" / "converted"):
            archive.add(path, path.relative_to(folder))
    assert ROOT in (SAMPLES / "models.json").read_text()


def write_memo(folder, patch):
    patch.setenv("LLAMASERVE_CACHE_DIR", str(folder / "cache"))
    catalog, model = stored.write_memo_catalog(folder)
    stored.command("show", "m", "--catalog", catalog)
    for kind, name in stored.memo_names(model).items():
        shutil.copy(folder / "cache" / "dry-loads" / "v2" / name, SAMPLES / f"memo-{kind}.json")


def write_disk_caches(folder, patch):
    for architecture in stored.CACHED_MODELS:
        (home := folder / architecture).mkdir()
        stored.ask_cached_model(home, *stored.write_cached_model(home, architecture))
        (file,) = home.glob("cache/prompts/*.kv")
        (SAMPLES / f"{architecture}-{file.name.partition('-')[2]}").write_bytes(file.read_bytes())


def write_chats(folder, patch):
    models = {
        "hello": {"path": chatml("Hello", " **there**", "!", " More"), "max_tokens": 3},
        "thinker": agent("<think>", "\nLet me see.\n", "</think>", "\n\nFour."),
    }
    with serve(folder, models) as server, chromium() as browser:
        page = browser.new_page()
        page.goto(server.url)
        page.get_by_label("Theme").select_option("dark")
        page.get_by_role("button", name="Settings", exact=True).click()
        page.get_by_label("System prompt").fill("Sois brève.")
        page.get_by_label("Temperature").fill("0.3")
        page.get_by_role("button", name="Save", exact=True).click()
        for model, texts in {"hello": ["Salut 🌙 <b>", "Again"], "thinker": ["2 + 2?"]}.items():
            page.locator("#new-chat").click()
            page.get_by_label("Model", exact=True).select_option(model)
            for turn, text in enumerate(texts):
                page.get_by_label("Message", exact=True).fill(text)
                page.keyboard.press("Enter")
                page.locator(".assistant .facts").nth(turn).filter(has_text="of context").wait_for()
        with page.expect_download() as download:
            page.get_by_role("button", name="Export all").click()
        shutil.copy(download.value.path(), SAMPLES / "chats-export.json")
        storage = {"records": page.evaluate(READ_RECORDS), "localStorage": page.evaluate("({ ...localStorage })")}
        save("chats.json", storage | {"shown": stored.shown_chats(page)})


if __name__ == "__main__":
    for write in (write_interface, write_catalogs, write_downloads, write_memo, write_disk_caches, write_chats):
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            write(Path(os.path.realpath(scratch)), patch)
