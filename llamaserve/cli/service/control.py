"""What the `service` commands do, on any system. Each waits until its result is there to see."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from llamaserve.cli.client import Client
from llamaserve.cli.options import settings_from
from llamaserve.cli.service.managers import STOP_SECONDS, manager_for
from llamaserve.cli.service.state import ServiceFiles
from llamaserve.core.errors import LlamaserveError
from llamaserve.registry.catalog.places import choose_catalog
from llamaserve.registry.catalog.shipped import SHIPPED_PATH

_START_SECONDS = 180  # a first start compiles the CPU kernels
_LAUNCH_SECONDS = 30  # until its process has begun
_POLL_SECONDS = 0.2


class LoginService:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.files = ServiceFiles.of_user()
        self.manager = manager_for(self.files)
        self._say = say

    def install(self) -> None:
        """Installs the service with this terminal's variables, and starts it, in place of one that is running."""
        if not settings_from().port:  # any other wrong variable is refused here too, where the user sees it
            raise LlamaserveError("With LLAMASERVE_PORT=0, no app could find the service. Name a port.")
        if self.manager.is_installed():
            self._stop()
        self.manager.install()
        names = [name for name in self.files.save_variables() if name.startswith("LLAMASERVE_")]
        self._say("The server now starts when you log in" + (f", with {', '.join(names)}." if names else "."))
        self.start()

    def uninstall(self) -> None:
        if not self.manager.is_installed():
            self._say("The service is not installed.")
            return
        self._stop()
        self.manager.uninstall()
        self.files.variables.unlink(missing_ok=True)
        self._say(f"The service is removed. Your catalog, your models and the log stay: {self.files.log}")

    def start(self) -> None:
        self._check_installed()
        client = self._client()
        if not self.files.is_running():
            if client.is_server_running():
                raise LlamaserveError(
                    f"Another llamaserve is running at {client.url}. Stop it, then run `llamaserve service start`."
                )
            before = self._last_record()
            self.manager.start()
            _wait(lambda: self.files.is_running() or self._last_record() != before, _LAUNCH_SECONDS)
        _wait(lambda: not self.files.is_running() or client.is_server_running(), _START_SECONDS)
        if not (self.files.is_running() and client.is_server_running()):
            self.manager.stop()  # or else the system would try again and again
            raise LlamaserveError(f"The service did not start. Its log, {self.files.log}, ends:\n{self._last_record()}")
        self.status()

    def stop(self) -> None:
        self._check_installed()
        self._stop()
        self._say("The service is stopped until your next login, or `llamaserve service start`.")

    def status(self) -> bool:
        """Says what the service is doing, and returns whether it is running."""
        if not self.manager.is_installed():
            self._say("The service is not installed. `llamaserve service install` runs the server from login.")
            return False
        client, is_running = self._client(), self.files.is_running()
        if not is_running:
            self._say("The service is stopped. `llamaserve service start` starts it.")
        elif client.is_server_running():
            self._say(f"The service is running. Paste {client.url}/v1 into your app, or chat at {client.url}")
        else:
            self._say(f"The service is running, but does not answer at {client.url} yet.")
        catalog = settings_from().catalog or choose_catalog([self.files.folder / "models.yaml", SHIPPED_PATH])
        self._say(f"Its catalog is {catalog}")
        self._say(f"Its log is {self.files.log}")
        return is_running

    def _stop(self) -> None:
        self.manager.stop()
        if not _wait(lambda: not self.files.is_running(), STOP_SECONDS):
            raise LlamaserveError(f"The service has not stopped in {STOP_SECONDS} s. Its log is {self.files.log}")

    def _check_installed(self) -> None:
        if not self.manager.is_installed():
            raise LlamaserveError("The service is not installed. Run `llamaserve service install`.")

    def _client(self) -> Client:
        self.files.use_variables()
        return Client.from_settings(settings_from())

    def _last_record(self) -> str:
        """Returns the log's last record. Its further lines are indented."""
        return re.split(r"\n(?=\S)", _read(self.files.log).decode(errors="replace").strip())[-1]


def read_log(path: Path, lines: int, *, follow: bool) -> Iterator[str]:
    """Yields the log's last lines, and with `follow` each later one, across rotations too.

    The file is open only while it is read, since Windows can't rotate one that is open.
    """
    older, seen = path.with_name(f"{path.name}.1"), _read(path)
    yield from (_read(older) + seen).decode(errors="replace").splitlines()[-lines:]
    while follow:
        time.sleep(1)
        now = _read(path)
        new = now[len(seen) :] if now.startswith(seen) else _read(older)[len(seen) :] + now
        yield from new.decode(errors="replace").splitlines()
        seen = now


def _read(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _wait(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
