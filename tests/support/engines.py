"""Stand-ins for the index of prebuilt engines, for PyPI and for a GPU's driver, and a Python to use them."""

import json
import os
import subprocess
import sys
import sysconfig
import threading
import venv
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from llamaserve.core.machine.engine import engine_package, site_folder
from scripts.set_up import ROOT
from scripts.wheels import files_of, publish

MISSING_LIBRARY = "import ctypes; ctypes.CDLL('libcudart-absent.so.12')"
ILLEGAL_INSTRUCTION = """
import os, signal
def llama_decode(*_):
    os._exit(0xC000001D - 2**32) if os.name == "nt" else signal.raise_signal(signal.SIGILL)
"""
_IMAGINED_GPU = """
import pkgutil
def gpus(*_):
    from llamaserve.core.model.memory_profile import Device
    return [Device("GPU0", "an imagined GPU", 2**30, 2**30)]
def measure(options, _):
    return {} if options.gpu_layers else (100, 10)
answers, resolve = dict(run_test_model=gpus, list_devices=gpus, measure=measure), pkgutil.resolve_name
pkgutil.resolve_name = lambda target: answers.get(target.partition(":")[2]) or resolve(target)
"""


@cache
def _engine_files():
    return {name: data for name, data in files_of(engine_package()).items() if "common" not in name}


def engine_files(last_lines=""):
    """The real engine, with some Python run at the end of its import."""
    start = "llama_cpp/__init__.py"
    return _engine_files() | {start: _engine_files()[start] + f"\n{last_lines}\n".encode()}


def engine_on_path(folder, last_lines):
    """The variables that make a process use the real engine's libraries with such bindings."""
    for name, data in engine_files(last_lines).items():
        if name.endswith(".py"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    return {"PYTHONPATH": str(folder), "LLAMA_CPP_LIB_PATH": str(engine_package() / "lib")}


def write_program(folder, name, python):
    """A program that runs these lines, with its arguments as the text `asked`."""
    folder.mkdir(exist_ok=True)
    script = folder / f"{name}-script.py"
    script.write_text(f"import sys\nasked = ' '.join(sys.argv)\n{python}\n", encoding="utf-8")
    if os.name == "nt":
        (folder / f"{name}.bat").write_text(f'@"{sys._base_executable}" -S "%~dp0{script.name}" %*')
    else:
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "$@"\n')
        (folder / name).chmod(0o755)


def nvidia_driver(folder, cuda="12.4", cards=(("RTX 3060 Laptop GPU", "8.6"),)):
    names, capabilities = ("\n".join(column) for column in zip(*cards, strict=True))
    header = f"| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: {cuda} |"
    answer = f"{names!r} if '=name' in asked else {capabilities!r} if '=compute_cap' in asked else {header!r}"
    write_program(folder, "nvidia-smi", f"print({answer})")


@dataclass
class Machine:
    """It has llamaserve and its libraries, no engine, and no programs but those put in `programs`."""

    folder: Path
    url: str
    index: ThreadingHTTPServer
    env: dict = field(default_factory=dict)

    @property
    def programs(self):
        return self.folder / "programs"

    def publish(self, name, last_lines="", files=None):
        return publish(self.folder / "index" / name, engine_files(f"NAME = {name!r}\n{last_lines}") | (files or {}))

    def publish_with_gpu(self, name, backend, gpu_speeds):
        """Its GPU is imagined: it passes the proof, and has these speeds. The CPU has 100 and 10 tokens a second."""
        files = {f"llama_cpp/lib/unused-ggml-{backend}.txt": b"", "sitecustomize.py": _IMAGINED_GPU.format(gpu_speeds)}
        return self.publish(name, files=files)

    def start(self, *arguments):
        python = self.folder / "venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PIP_", "CMAKE", "CXX"))}
        own = {
            "PATH": str(self.programs) + (os.pathsep + os.environ["PATH"] if os.name == "nt" else ""),
            "PYTHONPATH": "",
            "PYTHONIOENCODING": "utf-8",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{self.url}/pypi",
            "LLAMASERVE_ENGINE_INDEX": self.url,
        }
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([python, *arguments], env=inherited | own | self.env, encoding="utf-8", **streams)

    def python(self, *arguments, status=0):
        with self.start(*arguments) as process:
            printed, _ = process.communicate(timeout=300)
        assert process.returncode == status, printed
        return printed

    def install(self, *kind, status=0):
        return self.python("-m", "llamaserve", "engine", "install", *kind, status=status)

    def set_up(self, *flags, status=0):
        return self.python("-m", "llamaserve.install", *flags, status=status)

    def status(self):
        return json.loads(self.python("-m", "llamaserve", "engine", "--json"))

    def engine(self):
        """The name under which the engine in use was published."""
        return self.python("-c", "import llama_cpp; print(llama_cpp.NAME)").splitlines()[-1]


class _Files(SimpleHTTPRequestHandler):
    """The server's `fault` may answer for a wheel in its own way. It gets the handler and the wheel's bytes."""

    def do_GET(self):
        if self.path.endswith(".whl"):
            self.server.downloads.append((self.path.split("/")[1], self.headers["Range"]))
            if self.server.fault and self.server.fault(self, Path(self.translate_path(self.path)).read_bytes()):
                return
        super().do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def machine(folder):
    if engine_package().parent == site_folder():
        pytest.skip("pip put an engine among the libraries; `llamaserve engine install source` moves it")
    venv.create(folder / "venv")
    own = sysconfig.get_path("purelib", "venv", vars={"base": str(folder / "venv")})
    Path(own, "shared.pth").write_text(f"import sys; sys.path += {[str(ROOT), str(site_folder())]!a}")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder / "index")) as index:
        index.fault, index.downloads = None, []
        threading.Thread(target=index.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield Machine(folder, f"http://127.0.0.1:{index.server_port}", index)
        finally:
            index.shutdown()
