"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

COMMIT = "c0ffee" + "0" * 34


def gguf_start(architecture, numbers):
    """Returns the first bytes of a GGUF whose architecture has these keys."""

    def text(value):
        return struct.pack("<Q", len(value.encode())) + value.encode()

    keys = [text("general.architecture") + struct.pack("<I", 8) + text(architecture)]
    keys += [text(f"{architecture}.{key}") + struct.pack("<II", 4, value) for key, value in numbers.items()]
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + b"".join(keys)


class LargeFile:
    """A file of which the Hub can give only the size and the start."""

    def __init__(self, start, size):
        self._start, self._size = start, size

    def __len__(self):
        return self._size

    def __getitem__(self, part):
        return self._start[part]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # "owner/repo" to its files' names and bytes
        self.gated = set()
        self.refused = set()  # repos whose files get a 403, as from a company's proxy
        self.facts = {}  # by repo: what else the Hub says of it, such as "downloads", "pipeline_tag" or "gguf"
        self.page_size = 3  # of a search
        self.searches = []  # the query of each page that was asked for
        self.allowance = None  # how many more requests it answers before its rate limit
        self.xet = None  # a function of a path under /xet/ and the headers, which gives the answer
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
        if self.server.allowance is not None and re.search("/api/models|/resolve/", self.path):
            self.server.allowance -= 1
        if self.server.is_down:
            self._send(503, {})
        elif (self.server.allowance or 0) < 0:
            self._send(429, {"RateLimit": '"api";r=0;t=240'})
        elif self.path.startswith("/xet/"):
            self._send(*self.server.xet(self.path, self.headers))
        elif urlsplit(self.path).path == "/api/models":
            self._search()
        else:
            self._answer_for_repo()

    do_HEAD = do_GET

    def _search(self):
        query = parse_qs(urlsplit(self.path).query)
        self.server.searches.append(query)
        start, words = int(query.pop("cursor", [0])[0]), query["search"][0].lower().split()
        found = [
            self._describe(repo, has_sizes=False)
            for repo, files in self.server.repos.items()
            if all(word in repo.lower() for word in words) and any(name.endswith(".gguf") for name in files)
        ]
        found.sort(key=lambda repo: -repo.get("downloads", 0))
        end = start + self.server.page_size
        link = f'<{self.server.url}/api/models?{urlencode(query | {"cursor": end}, doseq=True)}>; rel="next"'
        self._send(200, {"Link": link} if found[end:] else {}, json.dumps(found[start:end]).encode())

    def _describe(self, repo, has_sizes):
        files = self.server.repos[repo].items()
        siblings = [{"rfilename": file, "size": len(data) if has_sizes else None} for file, data in files]
        return {"id": repo, "sha": COMMIT, "siblings": siblings} | self.server.facts.get(repo, {})

    def _answer_for_repo(self):
        repo, name = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/resolve/\w+/(.*))?", unquote(self.path)).groups()
        files = self.server.repos.get(repo)
        if files is None:
            self._send(404, {"X-Error-Code": "RepoNotFound"})
        elif name is None and "/tree/" in self.path:
            tree = [{"type": "file", "path": file, "size": len(data), "oid": "0" * 40} for file, data in files.items()]
            self._send(200, {}, json.dumps(tree).encode())
        elif name is None:
            self._send(200, {}, json.dumps(self._describe(repo, "blobs=true" in self.path.lower())).encode())
        elif repo in self.server.gated:
            self._send(401, {"X-Error-Code": "GatedRepo"})
        elif repo in self.server.refused:
            self._send(403, {})
        elif name not in files:
            self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        elif start := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):  # which is no download
            self._send(206, {}, files[name][: int(start[1]) + 1])
        else:
            self._send_file(name, files[name])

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
