"""Starts the server at login on Windows, through the user's Run key."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from llamaserve.cli.service.state import NAME, ServiceFiles
from llamaserve.registry.child import child_command

assert sys.platform == "win32"  # elsewhere, mypy stops reading here
import winreg  # noqa: E402


class RunKey:
    """At login, Windows runs `service start` with pythonw, which has no console.

    That starts the server with a hidden console. Its workers and their helpers share that one, so none opens a window.
    """

    _KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"

    def __init__(self, files: ServiceFiles) -> None:
        self._files = files

    def definition(self) -> str:
        return rf"HKEY_CURRENT_USER\{self._KEY}" + f"\n{NAME} = {self._login_command()}\n"

    def _login_command(self) -> str:
        python, *arguments = child_command("llamaserve")
        return subprocess.list2cmdline([Path(python).with_name("pythonw.exe"), *arguments, "service", "start"])

    def is_installed(self) -> bool:
        with suppress(FileNotFoundError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, self._KEY) as key:
            return bool(winreg.QueryValueEx(key, NAME))
        return False

    def install(self) -> None:
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, self._KEY) as key:
            winreg.SetValueEx(key, NAME, 0, winreg.REG_SZ, self._login_command())

    def uninstall(self) -> None:
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, self._KEY) as key:
            winreg.DeleteValue(key, NAME)

    def start(self) -> None:
        python, *arguments = self._files.server_command
        subprocess.Popen(
            [Path(python).with_name("python.exe"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP,
        )

    def stop(self) -> None:
        if self._files.is_running():
            self._files.stop_request.touch()
