"""Downloads under SOCKS proxy settings, with a stand-in proxy on loopback."""

import os
import select
import socket
import threading
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.preview.search import look_up
from tests.support.hub import stand_in_hub

WEIGHTS = b"GGUF weights"


class Socks5(StreamRequestHandler):
    """Relays to the stand-in hub alone, and notes the port that each client asked for."""

    rbufsize = 0

    def handle(self):
        _, methods = self.rfile.read(2)
        self.rfile.read(methods)
        self.wfile.write(b"\5\0")
        self.server.ports.append(int.from_bytes(self.rfile.read(10)[-2:]))  # a request with an IPv4 address
        with socket.create_connection(self.server.hub) as hub:
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            peers = {hub: self.connection, self.connection: hub}
            while True:
                source = select.select(list(peers), [], [])[0][0]
                data = source.recv(65536)
                if not data:
                    return
                peers[source].sendall(data)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
            monkeypatch.delenv(name)
        hub.repos["o/m"] = {"m-Q4_K_M.gguf": WEIGHTS}
        yield hub


@pytest.fixture
def proxy(hub):
    with ThreadingTCPServer(("127.0.0.1", 0), Socks5) as proxy:
        proxy.daemon_threads, proxy.hub, proxy.ports = True, hub.server_address, []
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def pull(tmp_path):
    files = ModelStore(tmp_path / "cache").pull(ModelSpec(name="m", hf="o/m"), lambda _stage, _done: None)
    return files.path.read_bytes()


@pytest.mark.parametrize(
    ("variable", "scheme"), [("ALL_PROXY", "socks"), ("all_proxy", "socks5"), ("HTTP_PROXY", "socks4")]
)
@pytest.mark.slow
def test_a_pull_goes_through_a_socks_proxy(hub, proxy, tmp_path, monkeypatch, variable, scheme):
    monkeypatch.setenv(variable, f"{scheme}://127.0.0.1:{proxy.server_address[1]}/")
    assert pull(tmp_path) == WEIGHTS
    assert set(proxy.ports) == {hub.server_port}
    assert look_up(["o/m"])["o/m"].weights == len(WEIGHTS)


def test_a_socks_proxy_that_the_hub_is_exempt_from_is_no_obstacle(proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks://127.0.0.1:{proxy.server_address[1]}/")
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    assert pull(tmp_path) == WEIGHTS
    assert proxy.ports == []


def test_a_proxy_that_is_down_is_named_without_its_password_and_is_not_bypassed(hub, proxy, tmp_path, monkeypatch):
    address = f"127.0.0.1:{proxy.server_address[1]}"
    proxy.shutdown()
    proxy.server_close()
    monkeypatch.setenv("ALL_PROXY", f"socks://me:secret@{address}")
    with pytest.raises(ModelUnavailable, match=f"through the proxy at {address}") as refusal:
        pull(tmp_path)
    assert "secret" not in refusal.value.message and hub.downloads == []
