"""One store, as the real Ollama writes it and as we write it in its layout."""

import hashlib
import json
import os
import shutil
import socket
import subprocess

import pytest

from tests.support.server import wait_until

SYSTEM = 'You are a pirate.\nSay "arr".'
PARAMETERS = {"temperature": 0, "num_ctx": 1024, "num_predict": 12, "seed": 42, "stop": ["<|end|>"], "num_keep": 4}
MESSAGES = [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A pirate."}]


def write_blob(store, given):
    """Stores a file, a text or JSON, and returns its digest."""
    text = None if hasattr(given, "read_bytes") else given if isinstance(given, str) else json.dumps(given)
    data = given.read_bytes() if text is None else text.encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return f"sha256:{digest}"


def manifest_of(store, **layers):
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": write_blob(store, given)}
        for kind, given in layers.items()
    ]
    return {"schemaVersion": 2, "layers": listed}


def write_model(store, name, **layers):
    """`name` is host/namespace/model/tag. A layer is a file, a text, or JSON."""
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps(manifest_of(store, **layers)))


def write_v2(store, name, manifest):
    """Names a manifest in the newer tree: by a link to its blob, or by a copy on Windows. Returns the blob."""
    blob = store / "blobs" / write_blob(store, manifest).replace(":", "-")
    (entry := store / "manifests-v2" / name).parent.mkdir(parents=True, exist_ok=True)
    entry.unlink(missing_ok=True)
    if os.name == "nt":
        shutil.copy(blob, entry)
    else:
        entry.symlink_to(os.path.relpath(blob, entry.parent))
    return blob


def list_of(store, **by_runner):
    """Returns a manifest list. A runner's manifest is None if it was not pulled."""
    digests = {runner: write_blob(store, own) if own else f"sha256:{'0' * 64}" for runner, own in by_runner.items()}
    children = [{"digest": digest, "runner": runner} for runner, digest in digests.items()]
    return {"schemaVersion": 2, "mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children}


def by_hand(store, base, adapter):
    layers = {"model": base, "adapter": adapter, "system": SYSTEM, "params": PARAMETERS, "messages": MESSAGES}
    write_model(store, "registry.ollama.ai/library/pirate/latest", **layers)
    write_model(store, "registry.ollama.ai/team/plain/v1", model=base)


def by_ollama(store, base, adapter):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    pirate = [
        f"ADAPTER {adapter}",
        f'SYSTEM """{SYSTEM}"""',
        *(f"MESSAGE {m['role']} {m['content']}" for m in MESSAGES),
    ]
    pirate += [f"PARAMETER {name} {value[0] if name == 'stop' else value}" for name, value in PARAMETERS.items()]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        own = {
            "OLLAMA_HOST": f"127.0.0.1:{probe.getsockname()[1]}",
            "OLLAMA_MODELS": str(store),
            "OLLAMA_NO_CLOUD": "1",
        }
    options = {
        "env": os.environ | own | {"HOME": str(base.parent)},
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    with subprocess.Popen(["ollama", "serve"], **options) as server:
        try:
            wait_until(lambda: not subprocess.call(["ollama", "list"], **options))
            for name, lines in {"pirate": pirate, "team/plain:v1": []}.items():
                (file := base.with_name("Modelfile")).write_text("\n".join([f"FROM {base}", *lines]))
                subprocess.check_call(["ollama", "create", name, "-f", file], **options)
        finally:
            server.terminate()
