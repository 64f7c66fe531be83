"""The real `llamaserve serve`, on a free loopback port, with models that a test describes."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil
import yaml

from tests.support.puppet import Puppet

_OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if os.name == "nt" else {}
_PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


@dataclass
class Server:
    process: subprocess.Popen
    catalog: Path
    log_file: Path

    @cached_property
    def url(self):
        return self.wait_for_log(r"(http://\S+?:\d+)/v1")[1].replace("0.0.0.0", "127.0.0.1")

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120)

    def workers(self):
        found = set()
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                # On Windows, an environment's python.exe only starts the real one.
                if child.cmdline()[-1:] == ["llamaserve.worker"] and not child.children():
                    found.add(child)
        return found

    def ask_to_stop(self):
        """With SIGTERM, or on Windows with Ctrl-C, which reaches every process of the server's console."""
        if os.name == "nt":
            subprocess.run([sys.executable, "-c", _PRESS_CTRL_C, str(self.process.pid)], check=True)
        else:
            self.process.terminate()

    def log(self):
        return self.log_file.read_text(encoding="utf-8", errors="replace")

    def wait_for_log(self, pattern):
        """A request's line is written after its reply, so a test must wait for it."""

        def search():
            alive = self.process.poll() is None
            found = re.search(pattern, self.log())
            assert found or alive, f"the server exited:\n{self.log()}"
            return found

        return wait_until(search, lambda: f"{pattern} is not in the log:\n{self.log()}")


def wait_until(condition, complaint=lambda: "it never happened", seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, complaint()
        time.sleep(0.03)
    return result


def llamaserve(*arguments, stdin=""):
    command = [sys.executable, "-m", "llamaserve", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", timeout=120)


def write_catalog(folder, models):
    """Each model is a Puppet, a path, or a catalog entry with one of those as its "path". The first is the default."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for name, model in models.items():
        entry = entries[name] = dict(model) if isinstance(model, dict) else {"path": model}
        if isinstance(puppet := entry.get("path"), Puppet):
            entry["path"] = folder / f"{name}.gguf"
            puppet.write(entry["path"])
        entry.update({key: str(value) for key, value in entry.items() if isinstance(value, Path)})
    draft = folder / "models.draft"
    content = {"default": next(iter(entries)), "models": entries} if entries else {"models": {}}
    draft.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
    return draft.replace(folder / "models.yaml")


@contextmanager
def serve(folder, models, *flags, env=None):
    catalog = write_catalog(folder, models)
    command = [sys.executable, "-m", "llamaserve", "serve", "--catalog", catalog, "--port", "0", *flags]
    environment = {
        "LLAMASERVE_THREADS": "1",
        **os.environ,
        "LLAMASERVE_CACHE_DIR": str(folder / "cache"),
        **(env or {}),
    }
    with (
        (folder / "server.log").open("wb") as log,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **_OWN_CONSOLE
        ) as process,
    ):
        try:
            server = Server(process, catalog, Path(log.name))
            assert server.url
            yield server
        finally:
            process.kill()
