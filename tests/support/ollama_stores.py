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


def write_model(store, name, **layers):
    """`name` is host/namespace/model/tag. A layer is a file, a text, or JSON."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, given in layers.items():
        data = (
            given.read_bytes()
            if hasattr(given, "read_bytes")
            else (given if isinstance(given, str) else json.dumps(given)).encode()
        )
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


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
