import ctypes
import platform

import httpx
import psutil
import pytest
from starlette.testclient import TestClient

from llamaserve import Settings, create_app
from tests.support.scripts import chatml
from tests.support.server import serve, wait_until, write_catalog

MIB = 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
def test_memory_comes_back_after_huge_refused_bodies(tmp_path):
    with serve(tmp_path, {"hello": chatml("Hello")}) as server:

        def refuse(size):
            body = {"model": "absent", "prompt": "a" * size}
            assert httpx.post(f"{server.url}/completion", json=body, timeout=120).status_code == 404

        front = psutil.Process(server.process.pid)
        refuse(1)
        before = front.memory_info().rss
        for size in (30, 25, 20):
            refuse(size * MIB)
        wait_until(lambda: front.memory_info().rss < before + 15 * MIB, front.memory_info, seconds=10)


def test_an_app_in_another_program_leaves_its_allocator_alone(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(ctypes, "CDLL", opened.append)
    with TestClient(create_app(Settings(catalog=write_catalog(tmp_path, {}))), base_url="http://localhost") as client:
        assert client.get("/health").is_success
    assert opened == []
