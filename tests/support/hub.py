"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # "owner/repo" to its files' names and bytes
        self.gated = set()
        self.is_down = False
        self.downloads = []  # the name and first byte of each
        self.headers = {}  # added to each file's
        self.damage = lambda data: data
        self.stall_at = None  # a download waits at this byte until `go_on` is set
        self.go_on = threading.Event()

    @contextmanager
    def stalling(self, byte):
        """Each download waits at this byte, until the function that is yielded is called."""

        def go_on():
            self.stall_at = None
            self.go_on.set()

        self.downloads.clear()
        self.go_on.clear()
        self.stall_at = byte
        try:
            yield go_on
        finally:
            go_on()

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-download."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo, name = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/resolve/\w+/(.*))?", unquote(self.path)).groups()
        files = self.server.repos.get(repo)
        if self.server.is_down:
            self._send(503, {})
        elif files is None:
            self._send(404, {"X-Error-Code": "RepoNotFound"})
        elif name is None and "/tree/" in self.path:
            tree = [{"type": "file", "path": file, "size": len(data), "oid": "0" * 40} for file, data in files.items()]
            self._send(200, {}, json.dumps(tree).encode())
        elif name is None:
            has_sizes = "blobs=true" in self.path.lower()
            siblings = [{"rfilename": file, "size": len(data) if has_sizes else None} for file, data in files.items()]
            self._send(200, {}, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
        elif repo in self.server.gated:
            self._send(401, {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            self._send_file(name, files[name])

    do_HEAD = do_GET

    def _send_file(self, name, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest(), **self.server.headers}
        start = int(re.findall(r"\d+", self.headers.get("Range", "0"))[0])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            self.server.downloads.append((name, start))
        self._send(206 if start else 200, headers, self.server.damage(data)[start:])

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            first = self.server.stall_at or len(body)
            self.wfile.write(body[:first])
            if body[first:]:
                self.server.go_on.wait()
                self.wfile.write(body[first:])

    def log_message(self, *_):
        pass


@contextmanager
def stand_in_hub(folder, monkeypatch):
    """Child processes started inside this use the stand-in, and a Hub cache in `folder`."""
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(folder))
        monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.go_on.set()
            hub.shutdown()
