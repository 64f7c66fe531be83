"""How each system starts a program at login: systemd, launchd, or Windows' Run key. None needs an administrator."""

import os
import plistlib
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import platformdirs

from llamaserve.cli.service.state import NAME, ServiceFiles
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.files import atomic_write
from llamaserve.core.text import one_line

STOP_SECONDS = 75  # running replies get 30 by default, and a worker as long again to save its prompt cache


class Manager(Protocol):
    def definition(self) -> str:
        """Returns what `install` gives the system."""

    def is_installed(self) -> bool: ...

    def install(self) -> None:
        """Makes the server start at each login. It does not start it now."""

    def uninstall(self) -> None: ...

    def start(self) -> None: ...

    def stop(self) -> None:
        """Tells the server to stop, and keeps the system from starting it again before the next login."""


def manager_for(files: ServiceFiles) -> Manager:
    if sys.platform == "win32":
        from llamaserve.cli.service.windows import RunKey

        return RunKey(files)
    return Launchd(files) if sys.platform == "darwin" else Systemd(files)


class Systemd:
    def __init__(self, files: ServiceFiles) -> None:
        self._files = files
        self._unit = platformdirs.user_config_path("systemd") / "user" / f"{NAME}.service"

    def definition(self) -> str:
        program, *arguments = self._files.server_command
        # systemd expands variables in the arguments, but not in the program's path.
        words = [_systemd_word(program), *(_systemd_word(each).replace("$", "$$") for each in arguments)]
        return f"""[Unit]
Description=llamaserve, a local chat server

[Service]
ExecStart={" ".join(words)}
Restart=on-failure
RestartSec=10
# Only the server gets SIGTERM, so that the workers can finish their replies.
KillMode=mixed
TimeoutStopSec={STOP_SECONDS}
# A worker that runs out of memory costs one model, not the server.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""

    def is_installed(self) -> bool:
        return self._unit.exists()

    def install(self) -> None:
        self._systemctl("daemon-reload")  # which fails before anything is written, where there is no systemd
        _write(self._unit, self.definition())
        self._systemctl("enable", str(self._unit))

    def uninstall(self) -> None:
        self._systemctl("disable", NAME)
        self._unit.unlink(missing_ok=True)
        self._systemctl("daemon-reload")

    def start(self) -> None:
        self._systemctl("start", NAME)

    def stop(self) -> None:
        self._systemctl("stop", NAME)

    def _systemctl(self, *arguments: str) -> None:
        fix = "The service needs a user session of systemd. Without one, start `llamaserve serve` by your own means."
        _call(["systemctl", "--user", *arguments], fix)


def _systemd_word(text: str) -> str:
    """Quotes one word of a unit's command, in which % starts a specifier."""
    for old, new in ("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"):
        text = text.replace(old, new)
    return text if re.fullmatch(r"[\w/.-]+", text) else f'"{text}"'


class Launchd:
    _FIX = "The service needs a user who is logged in at this Mac's screen."

    def __init__(self, files: ServiceFiles) -> None:
        self._files = files
        self._plist = Path.home() / "Library/LaunchAgents" / f"{NAME}.plist"

    def definition(self) -> str:
        agent = {
            "Label": NAME,
            "ProgramArguments": self._files.server_command,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": STOP_SECONDS,
            "ProcessType": "Interactive",  # or else macOS throttles it as background work
        }
        return plistlib.dumps(agent).decode()

    def is_installed(self) -> bool:
        return self._plist.exists()

    def install(self) -> None:
        _write(self._plist, self.definition())

    def uninstall(self) -> None:
        self._plist.unlink(missing_ok=True)

    def start(self) -> None:
        self.stop()  # an agent that is loaded but not running can't be loaded again
        _call(["launchctl", "bootstrap", self._domain(), str(self._plist)], self._FIX)

    def stop(self) -> None:
        with suppress(LlamaserveError):  # it was not loaded
            _call(["launchctl", "bootout", f"{self._domain()}/{NAME}"], self._FIX)

    def _domain(self) -> str:
        assert sys.platform != "win32"
        return f"gui/{os.getuid()}"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, mode=0o644) as file:
        file.write(os.fsencode(text))


def _call(command: list[str], fix: str) -> None:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except FileNotFoundError:
        raise LlamaserveError(f"This system has no {command[0]}. {fix}") from None
    if result.returncode:
        reason = one_line(result.stderr.strip()).rstrip(".") or f"status {result.returncode}"
        raise LlamaserveError(f"`{one_line(' '.join(command))}` failed: {reason}. {fix}")
