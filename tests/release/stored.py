"""What the tests of the samples share. A release wrote each sample, and none is ever written again."""

import hashlib
import io
import os
import re
import sys
from contextlib import redirect_stdout, suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import gguf
import httpx
import llama_cpp

from tests.support.random_models import write_random_model
from tests.support.scripts import chatml
from tests.support.server import serve

SAMPLES = Path(__file__).with_name("samples")
ROOT = "$ROOT"  # stands for the folder that a sample was written in
CACHED_MODELS = ("llama", "qwen35")  # the second is hybrid, so its cache has checkpoints
CONTEXT = 512
MESSAGES = [{"role": "system", "content": "Answer in one word, and kindly."}, {"role": "user", "content": "Why? " * 9}]


def command(*arguments):
    """What `llamaserve` prints. It runs in this process, which is many times quicker."""
    (script,) = entry_points(group="console_scripts", name="llamaserve")
    with patch.object(sys, "argv", ["llamaserve", *map(str, arguments)]), redirect_stdout(io.StringIO()) as out:
        try:
            script.load()()
        except SystemExit as ending:
            assert not ending.code
    return out.getvalue()


def listed(catalog):
    """Each model's name, size and source."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in command("list", "--catalog", catalog).splitlines()[1:]]
    return {name: [size, source] for name, size, _, source in rows}


def downloads_environment(folder):
    return {"HF_HUB_CACHE": str(folder / "hub"), "LLAMASERVE_CACHE_DIR": str(folder / "cache")}


def ask_cached_model(folder, model):
    """The reply's text, and how many tokens of its prompt were cached. The disk cache is whole afterwards."""
    entry = {"path": model, "context": CONTEXT, "gpu_layers": 0}
    with serve(folder, {"m": entry}, "--disk-cache", "1GiB") as server:
        body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 4}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()
        httpx.post(f"{server.url}/api/generate", json={"keep_alive": 0}, timeout=120).raise_for_status()
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def write_cached_model(folder, architecture, *, split=False):
    """Returns the model's parts."""
    if not split:
        return [write_random_model(folder / "m.gguf", architecture)]
    writer = gguf.GGUFWriter
    with patch.object(gguf, "GGUFWriter", lambda path, arch: writer(path, arch, split_max_tensors=12)):
        write_random_model(folder / "m.gguf", architecture)
    return sorted(folder.glob("m-*.gguf"))


# The two caches name their files after the model's file and the engine, which differ on each machine.
# So a test gives a sample the name that the release would have given it here.


def disk_cache_name(model, sample):
    status = model.stat()
    identity = model.resolve(), status.st_size, status.st_mtime_ns, status.st_ino
    engine = f"{llama_cpp.__version__!r}, {llama_cpp.llama_print_system_info()!r}"
    key = f"1 ({identity!r}, {engine}, {_load_options(Path(), 'None')})"
    return f"{hashlib.sha256(key.encode()).hexdigest()[:24]}-{sample.name.partition('-')[2]}"


def memo_names(model):
    """Of the model's survey, and of the dry load of a plan with `rope: {base: 500}`."""
    libraries = sorted(Path(find_spec("llama_cpp").origin).with_name("lib").glob("*ggml*"))
    facts = f"{list(map(_memo_identity, libraries))!a}, {[_memo_identity(model)]!a}"
    questions = {"survey": "4", "plan": _load_options(model, "500.0")}
    return {
        kind: f"{hashlib.sha256(f'({facts}, {question})'.encode()).hexdigest()[:32]}.json"
        for kind, question in questions.items()
    }


def _memo_identity(path):
    with suppress(OSError):
        status = path.stat()
        return os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns
    return (str(path),)


def _load_options(path, rope_base):
    return (
        f"LoadOptions(path={path!a}, context={CONTEXT}, kind='chat', parallel=4, kv_cache='f16', "
        f"rope=Rope(scaling=None, factor=None, original_context=None, base={rope_base}), "
        "gpu_layers=0, split=(), cpu_experts=0, rpc=())"
    )


def write_memo_catalog(folder):
    """Returns the catalog and its model."""
    chatml("Hi.").write(folder / "m.gguf")
    catalog = folder / "models.yaml"
    catalog.write_text(f"models:\n  m: {{path: m.gguf, context: {CONTEXT}, gpu_layers: 0, rope: {{base: 500}}}}")
    return catalog, folder / "m.gguf"


def shown_chats(page):
    """What the page shows of each chat, by its title."""
    chats = {}
    for title in page.locator("#chats a").all_text_contents():
        page.get_by_role("link", name=title, exact=True).click()
        page.locator("#chats a[aria-current=page]", has_text=title).wait_for()
        page.wait_for_function("() => !document.querySelector('.unrendered')")
        parts = page.locator("article .content, article .reasoning, article .notes li").all_text_contents()
        page.get_by_role("button", name="Settings", exact=True).click()
        settings = [page.get_by_label(label).input_value() for label in ("System prompt", "Temperature")]
        page.keyboard.press("Escape")
        chats[title] = [page.get_by_label("Model", exact=True).input_value(), *settings, *map(str.strip, parts)]
    return chats
