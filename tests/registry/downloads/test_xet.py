"""Files that are too large for HTTP, with the real Xet client against a stand-in for the Hub's storage."""

import hashlib
import json
import os
import random
import re
import struct
import subprocess
import sys

import pytest

from llamaserve.core.errors import DownloadStopped, ModelUnavailable
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.pulled_list import size_and_time
from llamaserve.registry.downloads.store import ModelStore
from tests.support.hub import COMMIT, stand_in_hub

pytest.importorskip("hf_xet")
pytestmark = pytest.mark.slow

CHUNK, XORB = 2**16, 2**20  # a xorb is Xet's unit of storage, a run of chunks
DATA = b"GGUF" + random.Random(0).randbytes(4 * XORB - 4)
SPEC = ModelSpec(name="m", hf="o/m")
# The real limit is 50 GB, and only a child's own Python can lower it.
LOWER_LIMIT = "from huggingface_hub import constants\nconstants.MAX_HTTP_DOWNLOAD_SIZE = 2**20\n"


class XetStorage:
    """Serves DATA as four xorbs. The third and the fourth wait for the Hub's `go_on` while `stalls` is set."""

    def __init__(self, hub):
        self.hub, self.stalls, self.sent = hub, False, []

    def __call__(self, path, headers):
        if path == "/xet/token":
            token = {"casUrl": f"{self.hub.url}/xet", "accessToken": "token", "exp": 2**33}
            names = "X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration"
            return 200, dict(zip(names, token.values(), strict=True)), json.dumps(token).encode()
        if path.startswith("/xet/v1/reconstructions/"):
            start, end = map(int, re.findall(r"\d+", headers["Range"]))
            return (200, {}, json.dumps(self._reconstruction(start, end)).encode()) if start < len(DATA) else (416, {})
        if path.startswith("/xet/xorbs/"):
            index = int(path.rpartition("/")[2])
            if index >= 2 and self.stalls:
                self.hub.go_on.wait()
            self.sent.append(index)
            return 206, {}, self._xorb(index)
        return 404, {}

    def _reconstruction(self, start, end):
        indexes, chunks = range(start // XORB, min(end, len(DATA) - 1) // XORB + 1), {"start": 0, "end": XORB // CHUNK}
        where = {"range": chunks, "url_range": {"start": 0, "end": len(self._xorb(0)) - 1}}
        return {
            "offset_into_first_range": start % XORB,
            "terms": [{"hash": f"{index + 1:064}", "unpacked_length": XORB, "range": chunks} for index in indexes],
            "fetch_info": {f"{i + 1:064}": [where | {"url": f"{self.hub.url}/xet/xorbs/{i}"}] for i in indexes},
        }

    def _xorb(self, index):
        header = struct.pack("<II", CHUNK << 8, CHUNK << 8)  # version 0 and the length; no compression and the length
        return b"".join(header + DATA[at : at + CHUNK] for at in range(index * XORB, (index + 1) * XORB, CHUNK))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LOWER_LIMIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.repos["o/m"] = {"m-Q4_K_M.gguf": DATA}
        hub.headers = {"X-Xet-Hash": "ab" * 32, "X-Xet-Refresh-Route": f"{hub.url}/xet/token"}
        hub.xet = XetStorage(hub)
        yield hub
        assert hub.downloads == []  # over HTTP


def stored_bytes(tmp_path):
    files = (path for path in (tmp_path / "hf/hub").rglob("*") if path.is_file() and not path.is_symlink())
    return sum(size for path in files if (size := path.stat().st_size) >= CHUNK)


def test_it_shows_progress_resumes_and_is_removed(hub, tmp_path):
    def stop_at_half(_stage, fraction):
        if fraction >= 0.5:
            raise DownloadStopped(f"at {fraction}")

    store, hub.xet.stalls = ModelStore(tmp_path / "cache"), True
    with pytest.raises(DownloadStopped, match=r"at 0\.5$"):
        store.fetch(SPEC, stop_at_half)
    assert store.unfinished() == {"o/m": len(DATA) // 2}

    hub.xet.stalls = False
    hub.xet.sent.clear()
    assert store.fetch(SPEC, lambda *_: None).path.read_bytes() == DATA
    assert sorted(hub.xet.sent) == [2, 3]
    assert stored_bytes(tmp_path) == len(DATA)
    assert store.remove(SPEC).freed >= len(DATA)
    assert stored_bytes(tmp_path) == 0


def test_without_xet_the_error_says_what_it_takes(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    with pytest.raises(ModelUnavailable, match=r"only through Xet.*HF_HUB_DISABLE_XET"):
        ModelStore(tmp_path / "cache").fetch(SPEC, lambda *_: None)


@pytest.mark.skipif(os.name == "nt", reason="the shared store needs links")
def test_what_an_earlier_release_left_in_the_shared_store_goes_with_its_last_repo(hub, tmp_path):
    store, repos = ModelStore(tmp_path / "cache"), ["o/m", "o/twin"]
    hub.repos["o/twin"] = hub.repos["o/m"]
    script = f"import huggingface_hub as hf\nfor repo in {repos}: hf.hf_hub_download(repo, 'm-Q4_K_M.gguf')"
    subprocess.run([sys.executable, "-c", script], check=True)
    with store.pulled_list.edit() as contents:
        for repo in repos:
            folder = tmp_path / "hf/hub" / f"models--{repo.replace('/', '--')}"
            link = folder / f"snapshots/{COMMIT}/m-Q4_K_M.gguf"
            blob = folder / "blobs" / hashlib.sha256(DATA).hexdigest()
            assert blob.is_symlink()
            contents.add_files(repo, link, blob)
            contents.set_weights(repo, link, is_checked=True)
            contents.ours |= {path: size_and_time(path) for path in (link, blob)}
    assert store.remove(SPEC).freed < CHUNK and stored_bytes(tmp_path) == len(DATA)
    assert store.remove(ModelSpec(name="twin", hf="o/twin")).freed >= len(DATA) and stored_bytes(tmp_path) == 0
